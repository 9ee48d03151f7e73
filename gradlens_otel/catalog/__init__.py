"""Every metric, field and kind of incident, declared once."""

from gradlens_otel.catalog.kinds import *  # noqa: F403
from gradlens_otel.catalog.metrics import *  # noqa: F403
