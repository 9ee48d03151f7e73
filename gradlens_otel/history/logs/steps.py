"""The step of each row, and the places where a run begins again."""

import math
from dataclasses import dataclass, field

from gradlens_otel.records import Sample


@dataclass
class Steps:
    """One count out of a log's several. It goes back only when the count of the training rows does."""

    now: int = 0
    counted_on: bool = False  # the log's own count starts again with each epoch
    _offset: int = 0
    _trained: int | None = None  # the log's count at its last training row
    _epoch: float = math.inf
    _others: dict[str, int] = field(default_factory=dict)

    def of_training(self, given: int, epoch: float | None) -> None:
        if self._trained is not None and given < self._trained:
            if epoch is not None and epoch > self._epoch:
                self._offset, self.counted_on = self.now + (not given), True
            else:
                self._offset, self.now = 0, given
        elif self._trained is None and not self._others:
            self.now = given
        self._trained, self._epoch = given, math.inf if epoch is None else epoch
        if self._offset + given > self.now:
            self.now = self._offset + given

    def of_other(self, given: int, name: str) -> bool:
        """Such a figure may have a count of its own, as of epochs. False if it belongs to no step so far."""
        back, self._others[name] = given < self._others.get(name, given), given
        if self._trained is None and back:
            self.now = given
        elif not self.counted_on:
            self.now = max(self.now, given)
        return self._trained is None or not back or given >= self.now


class Restarts:
    """Tells a new run in the same file from a rollback."""

    def __init__(self) -> None:
        self.count = 0
        self._first: tuple[int, float | None, float | None] | None = None
        self._last: tuple[int, float | None, float | None] = (0, None, None)

    def begins(self, sample: Sample) -> bool:
        step, loss, epoch = sample.step, sample.loss, sample.custom.get("epoch") if sample.custom else None
        (last_step, last_loss, last_epoch), first = self._last, self._first
        if loss is None and last_loss is not None:
            return False
        self._last = (step, loss, epoch)
        if first is None or (first[1] is None and loss is not None):
            self._first = self._last
            return False
        first_step, first_loss, first_epoch = first
        if epoch is not None and last_epoch is not None and first_epoch is not None:
            again = epoch < last_epoch and (epoch <= first_epoch or (epoch < 1 and step <= first_step))
        else:
            again = step <= first_step < last_step
            if again and loss is not None and first_loss is not None and last_loss is not None:
                # A step counter that starts again with each epoch leaves the loss where it was.
                again = not abs(loss - first_loss) >= abs(loss - last_loss)
        self.count += again
        return again
