"""What the user is trying to achieve: as they said it, and as the run shows it."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from gradlens_otel.bounds import shown
from gradlens_otel.catalog import Severity, Training
from gradlens_otel.config import SettingError, known, validated
from gradlens_otel.detectors.baselines.objective import Objective
from gradlens_otel.detectors.names import meaning_of
from gradlens_otel.detectors.training_kind import classify
from gradlens_otel.records import LoopEvidence, Sample

_MOST_NAMES = 2000
_LOSSES = 50  # of the training, whose median goes with a value of the objective
_OWN_FIGURES = {"loss": "loss", "grad_norm": "gradient_norm", "learning_rate": "learning_rate"}


class Limit(NamedTuple):
    above: float = math.inf
    below: float = -math.inf
    severity: Severity = "warning"


@dataclass
class Goal:
    """The settings of the same names. Wrong ones raise."""

    training: str | None = None
    objective: str | None = None
    direction: str | None = None
    limits: Mapping[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.checked_limits = {str(name): _limit(name, given) for name, given in self.limits.items()}
        if self.objective and not self.direction and not meaning_of(self.objective).sign:
            raise SettingError(
                f"objective is {shown(self.objective)}, whose name does not say which way is better. "
                'Set direction to "minimize" or "maximize".'
            )


class Purpose:
    """The kind of training and the objective, as far as the samples have shown them."""

    def __init__(self, goal: Goal) -> None:
        self._setting, self._loop = cast(Training | None, goal.training), LoopEvidence()
        self.training = classify(self._setting, self._loop, None)
        self.annealed = False  # so a gradual rise of the loss may be planned
        self.limits = goal.checked_limits
        self.objective: Objective | None = None
        self._goal = goal
        self._named: Training | None = None
        self._names: set[str] = set()
        self._weights: dict[str, float] = {}  # the first value of each metric that may be a term's weight
        self._rank = (math.inf, 0)
        self._losses: deque[float] = deque(maxlen=_LOSSES)
        if goal.objective:
            self._follow(goal.objective)

    @property
    def minimises(self) -> bool:
        """Whether a lower loss means a better model."""
        return self.training == "supervised"

    def observe(self, sample: Sample) -> bool:
        """True if the kind of training has changed."""
        before = self.training
        if sample.custom and not self._names.issuperset(sample.custom):
            self._meet(sample.custom, "")
        if sample.losses and not self._names.issuperset(sample.losses):
            self._meet(sample.losses, "loss/")
        if self._weights and not self.annealed:
            self.annealed = any(
                value_of(name, sample) not in (None, first) for name, first in self._weights.items()
            )
        self._loop = sample.loop or self._loop
        self.training = classify(self._setting, self._loop, self._named)
        self.annealed |= self._setting is None and "density" in self._loop.losses
        if sample.loss is not None and math.isfinite(sample.loss):
            self._losses.append(sample.loss)
        if (objective := self.objective) is not None:
            objective.observe(value_of(objective.name, sample), sample.step)
        return self.training != before

    def unseen(self) -> list[str]:
        """The metrics that the settings name, and that no sample has had."""
        wanted = [*filter(None, [self._goal.objective]), *self.limits]
        return [name for name in wanted if name not in self._names and name not in _OWN_FIGURES]

    def state(self) -> dict[str, Any]:
        return {"named": self._named, "objective": self.objective and self.objective.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._named = state.get("named")
        if objective := state.get("objective"):
            self._meet({objective["name"]: 0}, "")
            if self.objective is not None and self.objective.name == objective["name"]:
                self.objective.restore(objective)

    def _meet(self, metrics: Mapping[str, float], prefix: str) -> None:
        for name in metrics:
            if name in self._names or len(self._names) >= _MOST_NAMES:
                continue
            self._names.add(name)
            meaning = meaning_of(prefix + name)
            if self._named != "reinforcement":  # which has critics too
                self._named = meaning.training or self._named
            if meaning.annealed and self._goal.training is None:
                self._weights[name] = metrics[name]
            if not self._goal.objective and meaning.rank is not None and meaning.rank < self._rank:
                self._rank = meaning.rank
                self._follow(name)

    def _follow(self, name: str) -> None:
        meaning = meaning_of(name)
        sign = {"maximize": 1, "minimize": -1, None: meaning.sign}[self._goal.direction]
        self.objective = Objective(name, sign, meaning.held_out, self._losses)


def value_of(name: str, sample: Sample) -> float | None:
    for named in (sample.custom, sample.losses):
        if named and name in named:
            return named[name]
    return getattr(sample, _OWN_FIGURES[name]) if name in _OWN_FIGURES else None


def _limit(name: object, given: object) -> Limit:
    where = f"limits: {shown(name)}"
    if not isinstance(given, Mapping):
        raise SettingError(f'{where} must be a table such as {{"above": 0.2}}, not {shown(given)}.')
    values: dict[str, Any] = {}
    for key, value in given.items():
        known(key, Limit._fields, f"{where} has no entry")
        if key == "severity":
            known(str(value), ("warning", "critical"), f"{where} cannot have the severity")
            values[key] = value
            continue
        try:
            values[key] = validated(str(value), float, strict=False)  # as text, true is no number
        except ValueError as need:
            raise SettingError(f"{where}: {key} must be {need}, not {shown(value)}.") from None
    if not values.keys() & {"above", "below"}:
        raise SettingError(f"{where} needs above or below.")
    limit = Limit(**values)
    if limit.below > limit.above:
        raise SettingError(f"{where} has every value either above {limit.above:g} or below {limit.below:g}.")
    return limit
