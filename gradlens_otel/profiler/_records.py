"""What a profile is made of."""

from dataclasses import dataclass
from typing import NamedTuple

ROOT = "(root)"
Shape = tuple[int, ...]


class ProfileError(ValueError):
    """The model cannot be run on this input, or the request makes no sense. The message names the cause."""


class Timing(NamedTuple):
    """Seconds: the median of some runs, and their interquartile range."""

    median: float
    spread: float


class Tip(NamedTuple):
    """Advice, with the layers that it is about. There are none if it is about the whole run."""

    kind: str
    layers: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        more = f" and {len(self.layers) - 3} more" if len(self.layers) > 3 else ""
        return f"{', '.join(self.layers[:3])}{more}: {self.message}" if self.layers else self.message


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A module's costs, with those of all that it contains. None is "not measured"."""

    name: str
    type: str
    depth: int
    details: str  # its own description: sizes, kernel, bias
    tensors: str  # its own parameters
    same_as: str | None  # the first name of a module that has several
    calls: int
    inputs: tuple[Shape, ...]  # of the first call
    outputs: tuple[Shape, ...]
    parameters: int
    trainable_parameters: int
    macs: int
    flops: int
    training_macs: int | None  # forward and backward
    training_flops: int | None
    uncounted: tuple[str, ...]  # operations that have no formula
    parameter_bytes: int
    buffer_bytes: int
    output_bytes: int
    activation_bytes: int
    gradient_bytes: int | None
    optimizer_bytes: int | None
    training_bytes: int | None  # all of the above but the outputs
    latency: float | None = None
    latency_spread: float | None = None
    throughput: float | None = None
