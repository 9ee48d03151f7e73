"""The only way back from the worker to the training thread, and the only view of that thread that the worker has."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlens_otel.loop.phases import Position
from gradlens_otel.records import Incident, Loader
from gradlens_otel.torch_access.model.layout import LayerNames


@dataclass(slots=True)
class Requests:
    """The worker writes, and the training thread reads at the end of each step."""

    sample: bool = False  # check the weights, and sample the coming step, whatever the budget says
    every_gradient: bool = False  # something is unusual, so `gradients_every` does not hold
    # The layers whose gradient to take apart.
    probes: deque[str] = field(default_factory=lambda: deque(maxlen=16))
    may_probe: bool = True  # the signal that answers `probes` is on
    incidents: deque[Incident] | None = None  # for the user's callbacks, once there are any


class LoopState(NamedTuple):
    step: int
    position: Position
    thread: int
    devices: frozenset[int]  # the GPUs that hold the model
    names: LayerNames
    active: bool
    engine: str = "plain"
    loader: Loader | None = None
    rolls_out: bool = False
