"""limit_crossed: a metric is past a threshold that the user set."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from gradlens_otel.catalog import Severity
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Cause, Detector, Finding
from gradlens_otel.detectors.task import value_of
from gradlens_otel.records import Sample

_MOST_TOLD = 3


@dataclass
class _Episode:
    """The limits of one severity that have been crossed since all of them last held."""

    finding: Finding
    told: dict[str, str] = field(default_factory=dict)
    crossed: dict[str, int] = field(default_factory=dict)  # the last step past it, of those that are not back


@dataclass
class LimitCrossed(Detector):
    """One incident tells of all the limits of a severity. A warning waits while a critical one is crossed."""

    recovery: int = 30  # steps within the limit, so that a noisy metric gives one incident
    waits_for = ("custom", "losses")

    def __post_init__(self) -> None:
        self._episodes: dict[Severity, _Episode] = {}

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        step = sample.step
        for name, limit in past.task.limits.items():
            if (value := value_of(name, sample)) is None or math.isnan(value):
                continue
            episode = self._episodes.get(limit.severity)
            if value > limit.above or value < limit.below:
                episode = episode or _Episode(Finding(limit.severity, step, "", None, value, step))
                self._episodes[limit.severity] = episode
                side = f"above {limit.above:g}" if value > limit.above else f"below {limit.below:g}"
                episode.told.setdefault(name, f"{name} went {side}, to {value:.4g}, at step {step:,}.")
                episode.crossed[name] = step
                episode.finding.summary = " ".join(list(episode.told.values())[-_MOST_TOLD:])
            elif episode and not 0 <= step - episode.crossed.get(name, step) < self.recovery:
                del episode.crossed[name]
                if not episode.crossed:
                    del self._episodes[limit.severity]
        gravest = self._episodes.get("critical") or self._episodes.get("warning")
        return gravest.finding if gravest else None

    causes: ClassVar = {
        "own_limit": Cause(
            "A metric crossed a threshold of the `limits` setting.",
            "Look at that metric's curve on the monitor's page.",
        )
    }
