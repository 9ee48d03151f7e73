"""pandas saves NaN as an empty cell, which elsewhere means "not logged"."""

import math
from collections.abc import Sequence

from gradlens_otel.history.logs.names import meaning
from gradlens_otel.records import Sample

_AT_LEAST, _HELD = 3, 10_000  # rows


class Blanks:
    """Takes for NaN a loss that was in every row, and then is empty to the end of a run that goes on."""

    def __init__(self) -> None:
        self.first: int | None = None  # the step from which it was so taken
        self.sparse = False  # the loss is not logged in every row, so an empty one says nothing
        self._waiting: list[Sample] = []
        self._filled = self._gaps = 0
        self._beside: set[str] = set()  # what has been logged with the loss

    def add(self, sample: Sample, empty: bool) -> Sequence[Sample]:
        """Gives the samples that need wait no longer."""
        done = self.end() if self._waiting and sample.step < self._waiting[-1].step else []
        waiting = self._waiting
        if empty and not self.sparse and self._is_ruined(sample):
            waiting.append(sample)
            if len(waiting) >= _HELD:
                self.sparse = self._filled < _AT_LEAST
                done += self.end()
            return done
        if empty or (waiting and sample.loss is not None):
            self._gaps += len(waiting) + empty
            self.sparse = self._gaps >= _AT_LEAST
            done += waiting
            waiting.clear()
        elif waiting:
            done += self.end()
        self._filled += sample.loss is not None
        if sample.custom:
            self._beside.update(sample.custom)
        done.append(sample)
        return done

    def end(self) -> list[Sample]:
        waiting, self._waiting = self._waiting, []
        if len(waiting) >= _AT_LEAST and not self.sparse and self._filled >= 10 * self._gaps:
            self.first = waiting[0].step if self.first is None else self.first
            for sample in waiting:
                sample.loss = math.nan
        return waiting

    def _is_ruined(self, sample: Sample) -> bool:
        """Whatever else depends on the weights has gone too, and the row is not of another sort."""
        custom = sample.custom or {}
        if sample.losses or math.isfinite(math.nan if sample.gradient_norm is None else sample.gradient_norm):
            return False
        if any(meaning(name) == ("score", 0) for name in custom):
            return False
        return not self._filled or custom.keys() <= self._beside
