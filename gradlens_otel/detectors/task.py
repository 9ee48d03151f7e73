"""What the user is trying to achieve: as they said it, and as the run shows it."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from gradlens_otel.bounds import shown
from gradlens_otel.catalog import Training
from gradlens_otel.config import SettingError
from gradlens_otel.detectors.baselines.objective import Objective
from gradlens_otel.detectors.names import meaning_of
from gradlens_otel.detectors.training_kind import classify
from gradlens_otel.records import LoopEvidence, Sample

if TYPE_CHECKING:
    from gradlens_otel.validation import Limit

_MOST_NAMES = 2000
_LOSSES = 50  # of the training, whose median goes with a value of the objective
_OWN_FIGURES = {"loss": "loss", "grad_norm": "gradient_norm", "learning_rate": "learning_rate"}


@dataclass
class TaskSettings:
    """The settings of the same names. Wrong ones raise."""

    training: str | None = None
    objective: str | None = None
    direction: str | None = None
    limits: Mapping[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.checked_limits: dict[str, Limit] = {}
        if self.limits:
            from gradlens_otel.validation import checked_limit

            self.checked_limits = {str(name): checked_limit(name, one) for name, one in self.limits.items()}
        if self.objective and not self.direction and not meaning_of(self.objective).sign:
            raise SettingError(
                f"objective is {shown(self.objective)}, whose name does not say which way is better. "
                'Set direction to "minimize" or "maximize".'
            )


class Task:
    """The kind of training and the objective, as far as the samples have shown them."""

    def __init__(self, task_settings: TaskSettings) -> None:
        self._setting, self._loop = cast(Training | None, task_settings.training), LoopEvidence()
        self.training = classify(self._setting, self._loop, None)
        self.minimises = self.training == "supervised"  # a lower loss means a better model
        self.annealed = False  # so a gradual rise of the loss may be planned
        self.limits = task_settings.checked_limits
        self.objective: Objective | None = None
        self._settings = task_settings
        self._named: Training | None = None
        self._names: set[str] = set()
        self._met = False  # `_named` may have changed since the last sample
        self._weights: dict[str, float] = {}  # the first value of each metric that may be a term's weight
        self._rank = (math.inf, 0)
        self._losses: deque[float] = deque(maxlen=_LOSSES)
        if task_settings.objective:
            self._follow(task_settings.objective)

    def observe(self, sample: Sample) -> bool:
        """True if the kind of training has changed."""
        before, names = self.training, self._names
        if sample.custom and not names.issuperset(sample.custom):
            self._meet(sample.custom, "")
        if sample.losses and not names.issuperset(sample.losses):
            self._meet(sample.losses, "loss/")
        if sample.loop or self._met:
            self._loop, self._met = sample.loop or self._loop, False
            self.training = classify(self._setting, self._loop, self._named)
            self.minimises = self.training == "supervised"
            self.annealed |= self._setting is None and "density" in self._loop.losses
        if self._weights and not self.annealed:
            weights = self._weights.items()
            self.annealed = any(value_of(name, sample) not in (None, first) for name, first in weights)
        if sample.loss is not None and math.isfinite(sample.loss):
            self._losses.append(sample.loss)
        if (objective := self.objective) is not None:
            objective.observe(value_of(objective.name, sample), sample.step)
        return self.training != before

    def unseen(self) -> list[str]:
        """The metrics that the settings name, and that no sample has had."""
        wanted = [*filter(None, [self._settings.objective]), *self.limits]
        return [name for name in wanted if name not in self._names and name not in _OWN_FIGURES]

    def state(self) -> dict[str, Any]:
        return {"named": self._named, "objective": self.objective and self.objective.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._named, self._met = state.get("named"), True
        if objective := state.get("objective"):
            self._meet({objective["name"]: 0}, "")
            if self.objective is not None and self.objective.name == objective["name"]:
                self.objective.restore(objective)

    def _meet(self, metrics: Mapping[str, float], prefix: str) -> None:
        self._met = True
        for name in metrics:
            if name in self._names or len(self._names) >= _MOST_NAMES:
                continue
            self._names.add(name)
            meaning = meaning_of(prefix + name)
            if self._named != "reinforcement":  # which has critics too
                self._named = meaning.training or self._named
            if meaning.annealed and self._setting is None:
                self._weights[name] = metrics[name]
            if not self._settings.objective and meaning.rank is not None and meaning.rank < self._rank:
                self._rank = meaning.rank
                self._follow(name)

    def _follow(self, name: str) -> None:
        meaning = meaning_of(name)
        sign = {"maximize": 1, "minimize": -1, None: meaning.sign}[self._settings.direction]
        self.objective = Objective(name, sign, meaning.held_out, self._losses)


def value_of(name: str, sample: Sample) -> float | None:
    for named in (sample.custom, sample.losses):
        if named and name in named:
            return named[name]
    return getattr(sample, _OWN_FIGURES[name]) if name in _OWN_FIGURES else None
