"""Every metric, field and kind of incident, declared once."""

from gradlens_otel.catalog.fields import *  # noqa: F403
from gradlens_otel.catalog.kinds import *  # noqa: F403
from gradlens_otel.catalog.metrics import *  # noqa: F403
from gradlens_otel.catalog.metrics import Metric

_DECLARED = [value for value in list(globals().values()) if isinstance(value, Metric)]
METRICS: tuple[Metric, ...] = tuple(sorted(_DECLARED, key=lambda metric: "layer" in metric.labels[:1]))
