"""What a signal is: figures that cost too much for every step, and are taken on sampled ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradlens_otel.catalog import Field
from gradlens_otel.collectors.requests import Requests
from gradlens_otel.collectors.signals.saved_layers import SavedLayers
from gradlens_otel.config import Settings
from gradlens_otel.guard import Health
from gradlens_otel.loop.engines.base import Engine
from gradlens_otel.loop.engines.pieces import Sharding
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.records import Layers, Sample
from gradlens_otel.torch_access.copier import Gathered, HostCopier
from gradlens_otel.torch_access.model.layout import Layout
from gradlens_otel.torch_access.model.scaler import ScalerFinder

GradientOf = Callable[[Tensor], Tensor | None]  # a parameter's gradient, if this rank holds the whole of it


class CollectorContext(NamedTuple):
    """What the parts on the training thread share."""

    settings: Settings
    health: Health
    copier: HostCopier
    tracker: StepTracker
    scaler: ScalerFinder
    requests: Requests


# On a device, each launch costs. So the layers' figures take turns, each whole for a step of its own.
TURNS = EXTREMES, FOLLOWERS, NORMS, ZEROS, UNITS = range(5)


class Round(NamedTuple):
    """A step that is about to be sampled."""

    steps: int  # logged before it
    full: bool  # a round begins with it; otherwise some signal has asked for it
    rows: float | None  # the samples in the last step, if they are known
    turn: int | None = None  # steps since the round began, if it is spread over `TURNS` of them

    def has(self, turn: int) -> bool:
        """Whether the work of that turn is due."""
        return self.full if self.turn is None else self.turn == turn


@dataclass
class Events:
    """What a signal wants to hear of in a step. Only `calls` runs with gradients as the loop has them."""

    wanted: bool = False  # `finish` is to be called, though it hears of nothing here
    calls: Callable[[str, nn.Module, Any], None] | None = None  # any call of a module, with its output
    # A call that is part of training.
    forward: Callable[[str, nn.Module, tuple[Any, ...], Any], None] | None = None
    # The input of a linear or convolutional layer, from such a call or from what compiled code has saved. It comes
    # with the axis of its units, and with whether it gets a gradient.
    inputs: Callable[[str, Tensor, int, bool], None] | None = None
    saved: Callable[[SavedLayers], None] | None = None  # before each backward; nothing of it may be kept
    gradients: Callable[[Layout, GradientOf], None] | None = None  # after each backward
    # At the same moment, with the number of such moments so far.
    engine: Callable[[Layout, Engine, Sharding, int], None] | None = None
    # After a step, with the parameters it trains.
    optimizer: Callable[[NDArray[np.bool_]], None] | None = None

    @property
    def need_hook(self) -> bool:
        return bool(self.calls or self.forward or self.inputs)


class Pending(Protocol):
    """Figures on their way to the host. The worker has them write themselves into the step's sample."""

    def write(self, sample: Sample) -> None: ...


class LayerValues(NamedTuple):
    """The usual `Pending`. NaN stands for a layer whose figure turned out not to be known."""

    field: Field
    layers: list[str]
    values: Gathered

    def write(self, sample: Sample) -> None:
        values = self.values.values()
        known = ~np.isnan(values)
        names = tuple(name for name, there in zip(self.layers, known, strict=True) if there)
        sample.layers[self.field.series] = Layers(names, values[known])


class Signal(Protocol):
    """Every call runs behind the guard `name`. A signal subclasses this, and is listed in `SIGNALS`."""

    name: str
    budgeted: bool = True  # its time counts toward the budget that spaces the rounds
    due: float = math.inf  # the count of logged steps after which it needs a step, round or no round

    def __init__(self, context: CollectorContext) -> None: ...

    def start(self, round: Round, events: Events) -> None:
        """Subscribe, or leave this step alone."""

    def finish(self, layout: Layout) -> Sequence[Pending]:
        """End a step to which it subscribed."""

    def discard(self) -> None:
        """The monitor pauses or closes in the middle of such a step."""
        return None
