"""One step's figures."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.catalog import FIGURES, Training
from gradlens_otel.records.layers import Floats, Layers
from gradlens_otel.records.origin import Origin
from gradlens_otel.records.timing import Recompiles


class FlopCount(NamedTuple):
    """Either a step's FLOPs, or why they cannot be known."""

    flops: int | None
    precision: str | None  # in which most of them ran
    reason: str = ""
    detail: str = ""


class ParameterNorms(NamedTuple):
    names: tuple[str, ...]
    present: NDArray[np.bool_]  # which have a gradient
    squares: Floats
    first_bad: str | None  # the first that backward reached, of those whose gradient is not finite


class Replication(NamedTuple):
    """How the weights of data-parallel replicas compared, a few steps ago."""

    step: int
    ranks: tuple[int, ...]
    layers: tuple[str, ...]  # that differ
    odd_rank: int | None  # if one alone differs from all the others


class Pipelined(NamedTuple):
    """Of a rank that holds some stages of a pipeline."""

    measured: tuple[str, ...]  # the layers of all stages
    leads: bool  # it speaks for its stages


class Action(NamedTuple):
    """What protection did in a step."""

    kind: Literal["skip", "rollback", "give_way", "give_up"]  # the last two end skipping, and rolling back
    told: str
    saves: bool = True  # so the step's figures are no sign of trouble
    onset: int | None = None  # of a rollback: the first step whose weights may have been harmed


# labels: a classifier's. policy: a policy gradient. values: an error of the chosen actions' values.
# density: it holds an exponential or a logarithm of its own, as a VAE's does. distance: a plain regression's.
LossForm = Literal["labels", "policy", "values", "density", "distance", "other"]


class LoopEvidence(NamedTuple):
    """What the loop shows of its kind of training."""

    declared: Training | None = None  # by a trainer, or by the stored run that is replayed
    losses: frozenset[LossForm] = frozenset()
    environment: bool = False  # of an RL library, in the process
    optimizers_alternate: bool = False  # each steps after a backward pass of its own


class Setup(NamedTuple):
    """How the loop stood at an optimizer's step. It is looked at early in a run, and when the model is in eval()."""

    optimizers: int  # that have stepped on the training thread, the model's and others
    trainable: bool  # any of their parameters
    in_eval: bool  # all that they train, though dropout or batch statistics depend on that
    unheld: frozenset[str]  # layers that ask for a gradient and are in no optimizer
    copies: frozenset[str]  # those of them that mirror a trained network, as a target or an average does
    location: str | None  # the line of the step
    settings: Mapping[str, str] = MappingProxyType({})  # of the optimizers
    half_precision: Mapping[str, str] = MappingProxyType({})  # the dtype of each layer that is kept so
    new_optimizer: bool = (
        False  # one of the model's keeps a state, and had none before this process's first step
    )


@dataclass(slots=True)
class Sample:
    """One step of a live run, or one row of a log. None is "not measured"; NaN and infinity are values.

    A loop that logs less often than it steps gives further samples with the same `step` and no loss.
    """

    step: int
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None  # the largest of the groups
    step_seconds: float | None = None
    time: float | None = None  # on the monotonic clock; a log has none

    figures: dict[str, float] = field(default_factory=dict)  # by the column of a `Figure` with no attribute
    parts: dict[str, float] = field(default_factory=dict)  # the seconds of those that are known
    recompiles: Recompiles | None = None
    losses: dict[str, float] | None = None  # by name, where there are several
    custom: dict[str, float] | None = None  # the user's own metrics
    loop: LoopEvidence | None = None
    setup: Setup | None = None
    actions: Sequence[Action] = ()

    gradients: Layers | None = None  # norms of the layers that have a gradient
    unread: bool = False  # by `gradients_every`, so the last gradient that was read is still the latest
    without_gradient: tuple[str, ...] = ()  # trainable layers that have none
    gradient_cosine: float | None = None  # with the previous gradient, on a fixed sample of coordinates
    gradients_kept: bool = False  # the last update's gradients were still in `.grad` when backward began
    skipped: bool = False  # by a scaler; such a sample has no gradient figures
    discarded: bool = False  # by the loop's own guard, so that no update followed
    updated: bool = False  # an optimizer was seen to apply this gradient
    unapplied: Collection[str] = ()  # but not that of these layers

    nonfinite_weights: bool = False
    sound_weights: bool = False  # something else is not finite, and the weights were before the update
    origin: Origin | None = None  # None when all is finite, or the evidence is gone

    # Measured on some steps only, at least once in 200 unless the user asks for less.
    layers: dict[str, Layers] = field(default_factory=dict)  # by the name of a field, or of a deep statistic
    new_round: bool = False  # of sampling, so that older sampled figures are out of date
    relu_zeros: dict[str, float] | None = None  # of nn.ReLU's outputs, as gradlens reports them
    flops: FlopCount | None = None
    blames: Sequence[dict[str, Any]] = ()
    summed_over_ranks: bool = False  # the weights' figures are, and keep a schedule of their own
    replication: Replication | None = None
    pipelined: Pipelined | None = None

    # Of a live run only.
    wall_time: float | None = None  # of the call of log()
    samples: float | None = None
    tokens: float | None = None
    positions: float | None = None  # the tokens and their padding
    learning_rates: Sequence[float] = ()
    parameters: ParameterNorms | None = None  # None unless the gradient figures are the whole model's
    nonfinite: tuple[str, ...] = ()  # the sources that hold NaN or infinity

    @property
    def is_live(self) -> bool:
        """It comes from a monitor, which sees every step, and not from a log."""
        return self.time is not None

    @property
    def is_logged(self) -> bool:
        """A call of `log()` made it. A live run's other samples come from between two such calls."""
        return self.wall_time is not None

    def published(self) -> dict[str, float]:
        """The figures that have a metric, by column."""
        values = {
            column: getattr(self, figure.attribute) if figure.attribute else self.figures.get(column)
            for column, figure in FIGURES.items()
            if figure.metric
        }
        if not self.parameters:  # the norm is one shard's
            del values["grad_norm"]
        return {column: value for column, value in values.items() if value is not None}

    @property
    def is_metrics_only(self) -> bool:
        """It holds only metrics that belong to no training step, such as an evaluation's."""
        figures = (self.wall_time, self.loss, self.losses, self.gradient_norm, self.step_seconds)
        return self.custom is not None and not self.skipped and figures.count(None) == len(figures)


class Activity(NamedTuple):
    """What the training thread is doing now, for the stall detector. Times are on the monotonic clock."""

    phase: str  # startup (until the first step), train, data, paused, or a name given to phase()
    declared: bool  # start-up, compilation or a user's phase: these may take longer
    progress: float  # the last sign of life: a step, a declared phase's start or end, a forward pass
    location: str | None = None  # "train.py:41 in main", looked up once progress is overdue
