"""Every figure of the whole model, declared once. The series, the store, the page and the trackers loop over these."""

from dataclasses import dataclass

from gradlens_otel.catalog import metrics
from gradlens_otel.catalog.metrics import Gauge
from gradlens_otel.catalog.parts import PART_COLUMNS


@dataclass(frozen=True, eq=False)
class Figure:
    """A number that a step may have. `column` names it in `Sample.figures`, the store, the page and the trackers."""

    column: str
    metric: Gauge | None = None  # with one, its latest value is also served, and sent to the trackers
    sampled: bool = False  # a value holds until the next round of sampling, and not only for its step
    drawn: bool = True  # on the page
    flag: bool = False  # stored as 1, or not at all
    attribute: str = ""  # of `Sample`, which holds it in place of `figures` as it is read on every step


_OF_EVERY_STEP = (
    Figure("time", attribute="wall_time", drawn=False),
    Figure("loss", metrics.LOSS, attribute="loss"),
    Figure("grad_norm", metrics.GRADIENT_NORM, attribute="gradient_norm"),
    Figure("learning_rate", metrics.LEARNING_RATE, attribute="learning_rate"),
    Figure("step_seconds", attribute="step_seconds"),
    *(Figure(name, attribute=name, drawn=False) for name in ("samples", "tokens", "gradient_cosine")),
)
LOSS_SCALE = Figure("loss_scale", Gauge("gradlens.loss_scale", "The GradScaler's factor in the last step."))
_FLAGS = tuple(
    Figure(name, attribute=name, drawn=False, flag=True)
    for name in ("skipped", "nonfinite_weights", "gradients_kept")
)
_PARTS = tuple(Figure(column, drawn=False) for column in PART_COLUMNS.values())  # from `Sample.parts`
# These are read a few times a second.
HOST_BYTES = Figure("host_memory_bytes")
DEVICE_BYTES = Figure("device_memory_bytes")
WORKER_BYTES = Figure("worker_memory_bytes")  # what the child processes have gained since they started

FIGURES = {
    figure.column: figure
    for value in list(globals().values())
    for figure in (value if isinstance(value, tuple) else [value])
    if isinstance(figure, Figure)
}
