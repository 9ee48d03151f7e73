"""What the training thread hands to the worker. Arrays in it are valid once the copier has landed `ticket` copies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradlens_otel.collectors.finite_check import FiniteCheck
from gradlens_otel.collectors.gradients.reading import AppliedGradient
from gradlens_otel.collectors.signals.base import Pending
from gradlens_otel.records import Action, Floats, Holds, LoopEvidence, Recompiles, Setup

Number = float | Floats  # an array stands for a number that is still on its way from a device


@dataclass(slots=True)
class Step:
    number: int
    time: float
    gradient: Sequence[AppliedGradient]
    ticket: int = 0
    wall_time: float | None = None  # None for a gradient or metrics from between two calls of log()
    times: Mapping[str, float] | None = None  # by part. On a device, they are filled in later
    recompiles: Recompiles | None = None
    positions: int | None = None
    unread: bool = False  # its gradient, by `gradients_every`
    loss: Number | None = None
    samples: Number | None = None
    tokens: Number | None = None
    custom: dict[str, Number] | None = None
    losses: dict[str, Number] | None = None
    loop: LoopEvidence | None = None
    setup: Setup | None = None
    actions: Sequence[Action] = ()
    learning_rates: Sequence[Number] = ()
    sampled: Sequence[Pending] = ()
    new_round: bool = False  # of sampling, so that older sampled figures are out of date
    # On the host, only when something is not finite: at the end of backward, and at log().
    weights_before: FiniteCheck | None = None
    weights_after: FiniteCheck | None = None


class Rebaseline(NamedTuple):
    ticket: int = 0


class Tagged(NamedTuple):
    """The labels of the steps that follow."""

    tags: dict[str, object]
    ticket: int


class Saved(NamedTuple):
    """The weights of `step` are being saved. The checkpoint is incomplete until it is `Revised`."""

    step: int
    path: str
    time: float
    wall_time: float
    weights: FiniteCheck | None
    ticket: int


class Revised(NamedTuple):
    wall_time: float  # of `Saved`
    path: str
    holds: Holds
    written: bool
    ticket: int = 0


class Checked(NamedTuple):
    weights: FiniteCheck | None
    ticket: int


class Ended(NamedTuple):
    """The run ends here, and not by a failure."""

    by_itself: bool  # and not by a signal
    weights: FiniteCheck | None
    ticket: int


Command = Rebaseline | Tagged | Saved | Revised | Checked | Ended
