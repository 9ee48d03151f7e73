"""A whole run's losses in a fixed amount of memory: enough to judge a resume, and to count lost work."""

import math
from bisect import bisect_left
from typing import Any, NamedTuple

from gradlens_otel.records import Sample

_MOST_BUCKETS = 512
_FIRST_SPAN = 10  # steps in a bucket


class Bucket(NamedTuple):
    """Some steps in a row. A figure that none of them had is NaN."""

    first: int
    last: int
    seconds: float
    loss: float  # the median
    loss_high: float  # nine in ten were lower
    lowest_rate: float
    highest_rate: float


class LossHistory:
    """When it is full, neighbours are joined, and new buckets become twice as long."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.redone = 0
        self._banked = 0.0  # seconds of steps that were numbered otherwise
        self.step: int | None = None
        self._span = _FIRST_SPAN
        self._open: list[tuple[int, float | None, float | None, float | None]] = []

    @property
    def seconds(self) -> float:
        """The time taken by the steps that still count."""
        in_buckets = sum(one.seconds for one in self.buckets)
        return self._banked + in_buckets + sum(row[1] or 0.0 for row in self._open)

    def add(self, sample: Sample) -> None:
        self.step = sample.step
        self._open.append((sample.step, sample.step_seconds, sample.loss, sample.learning_rate))
        if len(self._open) >= self._span:
            self.cut()

    def cut(self) -> None:
        """End a bucket here. Done at each checkpoint, it makes a rewind to one exact."""
        if self._open:
            self.buckets.append(self._summary())
            self._open = []
        if len(self.buckets) > _MOST_BUCKETS:
            *old, newest = self.buckets
            self.buckets = [*map(_joined, old[::2], old[1::2]), *old[len(old) // 2 * 2 :], newest]
            self._span = max(self._span, (newest.last - old[0].first) // _MOST_BUCKETS)

    def near(self, step: int) -> list[Bucket]:
        """The buckets that hold `step` and the one before, or else the last."""
        lasts = [one.last for one in self.buckets]
        return self.buckets[bisect_left(lasts, step - 1) : bisect_left(lasts, step) + 1] or self.buckets[-1:]

    def rewind(self, step: int) -> None:
        """The run does `step` again: it and those after it are lost."""
        self.cut()
        if self.step is not None and self.step >= step:
            self.redone += self.step - step + 1
        self.buckets = [one for one in self.buckets if one.first < step]
        if self.buckets and (end := self.buckets[-1]).last >= step:
            share = (step - end.first) / (end.last - end.first + 1)
            self.buckets[-1] = end._replace(last=step - 1, seconds=end.seconds * share)
        self.step = None

    def count_again(self) -> None:
        """The work stands, but the run numbers its steps from the start again."""
        self._banked = self.seconds
        self.buckets, self._open, self.step, self._span = [], [], None, _FIRST_SPAN

    def state(self) -> dict[str, Any]:
        buckets = [*self.buckets, *([self._summary()] if self._open else [])]
        return {"stretches": buckets, "redone": self.redone, "span": self._span, "banked": self._banked}

    def restore(self, state: dict[str, Any]) -> None:
        self.buckets = [Bucket(int(a), int(b), *map(float, rest)) for a, b, *rest in state["stretches"]]
        self.redone, self._span = int(state["redone"]), int(state["span"])
        self._banked = float(state["banked"])
        self.step = self.buckets[-1].last if self.buckets else None

    def _summary(self) -> Bucket:
        steps, seconds, losses, rates = zip(*self._open, strict=True)
        finite = sorted([loss for loss in losses if loss is not None and math.isfinite(loss)]) or [math.nan]
        known = [rate for rate in rates if rate is not None] or [math.nan]
        middle, high = finite[len(finite) // 2], finite[len(finite) * 9 // 10]
        return Bucket(steps[0], steps[-1], sum(filter(None, seconds)), middle, high, min(known), max(known))


def _joined(one: Bucket, other: Bucket) -> Bucket:
    seconds, loss = one.seconds + other.seconds, (one.loss + other.loss) / 2
    rates = min(one.lowest_rate, other.lowest_rate), max(one.highest_rate, other.highest_rate)
    return Bucket(one.first, other.last, seconds, loss, max(one.loss_high, other.loss_high), *rates)
