"""Every metric, figure and kind of incident, declared once."""

from gradlens_otel.catalog.fields import *  # noqa: F403
from gradlens_otel.catalog.figures import *  # noqa: F403
from gradlens_otel.catalog.figures import FIGURES
from gradlens_otel.catalog.kinds import *  # noqa: F403
from gradlens_otel.catalog.metrics import *  # noqa: F403
from gradlens_otel.catalog.metrics import Metric

_DECLARED = [value for value in list(globals().values()) if isinstance(value, Metric)]
_DECLARED += [one.metric for one in FIGURES.values() if one.metric and one.metric not in _DECLARED]
METRICS: tuple[Metric, ...] = tuple(sorted(_DECLARED, key=lambda metric: "layer" in metric.labels[:1]))
