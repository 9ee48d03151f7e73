"""Says once when the monitor takes much of the training's time."""

from collections.abc import Sequence

from gradlens_otel.guard import Health
from gradlens_otel.records import Sample
from gradlens_otel.worker.consumer import Consumer

MUCH = 0.1
_SETTLED = 400  # steps, during which more is sampled than later
_STEPS, _SECONDS = 1000, 30.0  # either is enough to judge by


class OwnCost(Consumer):
    def __init__(self, health: Health, gradients_every: int) -> None:
        self._health, self._every = health, gradients_every
        self._steps, self._seconds = -_SETTLED, 0.0
        self._before = 0.0

    def add(self, samples: Sequence[Sample]) -> None:
        timed = [one.step_seconds for one in samples if one.step_seconds]
        settling, self._steps, self._seconds = (
            self._steps < 0,
            self._steps + len(timed),
            self._seconds + sum(timed),
        )
        if settling:
            self._steps, self._seconds, self._before = min(0, self._steps), 0.0, self._health.seconds
        elif self._steps >= _STEPS or self._seconds >= _SECONDS:
            if (share := (self._health.seconds - self._before) / self._seconds) > MUCH:
                remedy = " gradients_every=10 lowers that." * (self._every == 1)
                message = (
                    f"by its own count, the monitor takes {share:.0%} of these short steps' time.{remedy}"
                )
                self._health.guard("monitor").status.say_once("cost", message)
            self._steps, self._seconds, self._before = 0, 0.0, self._health.seconds
