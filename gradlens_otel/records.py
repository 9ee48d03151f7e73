"""What the parts of the monitor hand each other. Floats and names only, never tensors."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.catalog import FIGURES, Kind, Level, Metric, Severity, State, Training

Floats: TypeAlias = NDArray[np.float64]
Facts: TypeAlias = Mapping[str, Any]  # what is known of an incident and is no figure by step

# A metric's series: label values, in the catalogue's order, to the value. An empty label is left out.
Series: TypeAlias = Mapping[tuple[str, ...], float]


class StopTraining(Exception):
    """Raise this from an `on_incident` callback, and it comes out of `log()`."""


class Layers(NamedTuple):
    """A figure for each of some layers, in model order.

    While the set of layers stays the same, `names` is usually the same object from step to step.
    """

    names: tuple[str, ...]
    values: Floats

    @classmethod
    def of(cls, values: Mapping[str, float]) -> "Layers":
        return cls(tuple(values), np.array(list(values.values()), float))

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.names, self.values.tolist(), strict=True))


def named(layer: str) -> str:
    """A Sequential's layers are numbered, and a bare number would not read as one."""
    return f"layer {layer}" if layer[:1].isdigit() else layer


def total_of(losses: Mapping[str, float]) -> float:
    """The one that is called the total, or else their sum. It is finite only if they all are."""
    everything = sum(losses.values())
    stated = (value for name, value in losses.items() if name.lower() in ("loss", "total", "total_loss"))
    return next(stated, everything) if math.isfinite(everything) else everything


class Origin(NamedTuple):
    """Where NaN or infinity first appeared in a step."""

    # weight: it was in that layer's parameters before this step's update. input: in what that layer was fed
    # from outside. forward: in its output. backward: the loss was finite, and its gradient went bad first.
    # statistics: in that norm layer's running statistics, while the parameters are finite.
    source: Literal["weight", "input", "forward", "backward", "statistics"]
    layer: str


class Operation(NamedTuple):
    """The first that gave NaN or infinity."""

    name: str  # as autograd has it
    layer: str | None = None
    after: str | None = None  # the last layer with parameters that ran before it
    backward: bool = False  # its value was finite, and its gradient was not
    outside: bool = False  # what it was given from outside the model is to blame
    half: bool = False  # it ran in float16

    def __str__(self) -> str:
        where = f", after {named(self.after)}" if self.after else ""
        where = f", in {named(self.layer)}" if self.layer else where
        if self.backward:
            return f"The gradient most likely went bad in {self.name}{where}."
        return f"The first operation that was not finite is {self.name}{where}."


ODDITIES = ("not finite", "every label ignored", "huge", "all zero")  # of a row, the gravest first
REPEATS = "repeats"  # the topic of the note that a resumed run has the same batches again


@dataclass(frozen=True)
class BadBatch:
    """The batch of a step that went wrong. It is blamed only if it has `rows`."""

    step: int
    rank: int
    rows: tuple[int, ...]  # that stand out
    indices: tuple[int, ...] | None  # their places in the dataset, or the whole batch's
    how: str | None = None  # one of ODDITIES
    tensor: str | None = None  # in which they do
    path: str | None = None  # with `save_batches`. Among the facts, it starts from the run's folder

    def told(self, with_rank: bool) -> str:
        batch = f"the batch of step {self.step:,}{f' on rank {self.rank}' * with_rank}"
        among = "among " * (0 < len(self.rows) < len(self.indices or ()))
        places = f" ({among}dataset {_numbers('index', 'indices', self.indices)})" if self.indices else ""
        if not self.rows:
            return f"No row stands out in {batch}{places}."
        rows = f"{_numbers('row', 'rows', self.rows)}{places} stand{'s' * (len(self.rows) == 1)} out"
        return f"In {batch}, {rows}: {self.how} in {self.tensor}."


def _numbers(one: str, many: str, numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 8:,} more" * (len(numbers) > 8)
    return f"{one if len(numbers) == 1 else many} {', '.join(map(str, numbers[:8]))}{more}"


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


class Recompiles(NamedTuple):
    """How often torch.compile has compiled a function again."""

    times: int = 0
    reason: str = ""  # torch's own, for the last time
    gave_up: bool = False  # at its limit

    def after(self, earlier: "Recompiles | None") -> "Recompiles":
        times, reason, gave_up = earlier or Recompiles()
        return Recompiles(times + self.times, self.reason or reason, self.gave_up or gave_up)

    def __str__(self) -> str:
        count = "once" if self.times == 1 else f"{self.times:,} times"
        told = [f"torch.compile compiled again {count}."] * (self.times > 0)
        told += ["It hit its limit of recompilations, and falls back to eager mode."] * self.gave_up
        return " ".join(told + [f"Its last reason: {self.reason}."] * bool(self.reason))


class Loader(NamedTuple):
    """How a DataLoader is set up."""

    workers: int
    persistent: bool = False
    pinned: bool = False


class TimeFacts(NamedTuple):
    """What advice on a run's speed rests on, beside the seconds of its parts."""

    steps: int = 0  # that were timed
    seconds: float = 0.0  # of those
    epoch_start: float = 0.0  # of the wait for data
    padding: float = 0.0
    positions: float = 0.0  # in the batches of text, with their padding
    recompile_count: int = 0
    recompile_reason: str = ""
    gave_up: bool = False
    workers: int = -1  # of the DataLoader, if there is one
    persistent: bool = False
    pinned: bool = False
    on_gpu: bool = False
    cores: float = 1.0
    rolls_out: bool = False  # it is reinforcement learning

    @classmethod
    def of(cls, stored: Mapping[str, float | str]) -> "TimeFacts":
        return cls(*(type(usual)(stored.get(name, usual)) for name, usual in cls._field_defaults.items()))

    @property
    def recompiles(self) -> Recompiles:
        return Recompiles(self.recompile_count, self.recompile_reason, self.gave_up)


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


@dataclass(frozen=True)
class Incident:
    """Something that went wrong in a run."""

    kind: Kind
    severity: Severity
    step: int  # the onset
    detected_step: int
    message: str
    layer: str | None = None
    resolved_step: int | None = None
    peak: float | None = None  # the worst value of the figure that was judged
    peak_step: int | None = None
    number: int = 0  # counts a run's incidents from 1, and stays the same as one changes
    checkpoint_step: int | None = None  # of the last healthy checkpoint before it
    checkpoint_path: str | None = None


# unchecked: nobody has looked, or could. missing: it was never found, as when it is on another host.
# incomplete: it is being written, or that was cut short.
FileState = Literal["unchecked", "present", "missing", "incomplete", "overwritten", "deleted"]
# state: the weights and an optimizer's state. unknown: the user has named it, and we did not see it saved.
Holds = Literal["unknown", "weights", "state"]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that the run saved. It is healthy if no blow-up or bad resume had begun by then."""

    step: int
    path: str
    healthy: bool
    time: float  # seconds since 1970
    file: FileState = "unchecked"
    holds: Holds = field(default="unknown", repr=False, compare=False)
    stamp: str = field(default="", repr=False, compare=False)  # private: what the file was when it was saved

    @property
    def lost(self) -> bool:
        return self.file in ("incomplete", "overwritten", "deleted")


@dataclass(frozen=True)
class Failure:
    """The exception that ended a run, or the signal that killed it."""

    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True)
class Verdict:
    """How a run stands. `healthy` is given only on evidence that is current."""

    level: Level
    headline: str
    detail: str = ""
    incident: int | None = None  # the number of the one that it speaks of
    failure: Failure | None = None
    checkpoint: str | None = None  # the path of the last healthy one

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.headline}.", self.detail, str(self.failure or "")]))


NO_VERDICT = Verdict("unknown", "Not known to be healthy", "The monitor does not answer.")


@dataclass(frozen=True)
class Identity:
    """Which process of which run this is."""

    run: str
    host: str
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    attempt: int = 0
    labels: dict[str, str] = field(default_factory=dict, hash=False)  # the user's own


class Change(NamedTuple):
    """An incident has opened, become graver or ended."""

    incident: Incident
    news: bool  # it has not merely ended
    verdict: Verdict  # the run's, after it
    cause: tuple[str, str] | None = None  # the likely one's name and summary
    inherited: bool = False  # an earlier attempt opened it, so its `resolved_step` is that one's last

    @property
    def ending(self) -> str:
        return (
            "is over since the restart"
            if self.inherited
            else f"ended at step {self.incident.resolved_step:,}"
        )


class Update(NamedTuple):
    """What has happened since the last update. The snapshot shows it already."""

    samples: Sequence[Sample]
    changes: Sequence[Change]


@dataclass(frozen=True)
class Snapshot:
    """All that readers see, at one moment. A metric with no series is absent; values may be non-finite."""

    state: State
    series: Mapping[Metric, Series]
    incidents: tuple[Incident, ...] = ()
    verdict: Verdict = NO_VERDICT
    redacted: Mapping[str, str] = field(default_factory=dict)  # each message and detail, without its paths
    left_to_parent: bool = False  # `gradlens-otel run` will tell of the run's end, or restart it
