"""What the training thread hands to the worker."""

from dataclasses import dataclass, field

from gradlens_otel.collectors.gradients.reading import Part
from gradlens_otel.collectors.model.soundness import Soundness
from gradlens_otel.collectors.signals.probes import Probed
from gradlens_otel.collectors.signals.sampling import Sampled
from gradlens_otel.collectors.signals.weights import WeightNorms
from gradlens_otel.records import Floats

Number = float | Floats  # an array stands for a number that is still on its way from a device


@dataclass(slots=True)
class Step:
    """Its arrays are valid once the copier has landed `ticket` copies."""

    number: int
    time: float
    gradient: list[Part]
    logged: bool = False  # False for a gradient that was applied between two calls of log()
    ticket: int = 0
    wall_time: float = 0.0
    seconds: float | None = None
    loss: Number | None = None
    samples: Number | None = None
    tokens: Number | None = None
    custom: dict[str, Number] = field(default_factory=dict)
    learning_rates: list[Number] = field(default_factory=list)
    sampled: Sampled | None = None
    probed: Probed | None = None
    # Taken only when something is not finite: at the end of backward, and at log().
    weights_before: WeightNorms | None = None
    weights_after: WeightNorms | None = None
    rebaseline: bool = False  # no step at all, but the user's word that a planned change comes here
    checkpoint: str | None = None  # no step either: a checkpoint was saved to this path
    last: bool = False  # nor this: the run ends here
    soundness: Soundness | None = None  # of the weights, at those two
    tags: dict[str, object] | None = None  # nor this: the labels of the steps that follow

    @property
    def is_word(self) -> bool:
        return self.rebaseline or self.last or self.checkpoint is not None or self.tags is not None
