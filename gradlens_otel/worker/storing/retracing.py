"""Holds a resumed attempt's batches against those of the attempts before it."""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from gradlens_otel.collectors.origin.looks import Glimpse, Look
from gradlens_otel.diagnosis.sighted import NOT_REPRODUCED
from gradlens_otel.guard import Guard
from gradlens_otel.history.store.batch import Past
from gradlens_otel.records import REPEATS, Facts

_OPENING = 64  # looks, which are of an attempt's first steps
_KEPT = 16  # digests of each attempt, and four times as many in all
_SURE = 3  # batches or rows that come again
_MOST_MARKS = 100_000
_SAME_LOSS = 1e-6


def bad_steps(past: Past) -> dict[int, Facts]:
    """Where the run's values stopped being finite, with what was seen there."""
    return {one.step: past.facts[one.number] for one in past.incidents if one.kind == "nonfinite"}


def digest_of(look: Look) -> str | None:
    marks = [_marks(batch) for batch in _own(look)]
    return hashlib.blake2s(np.concatenate(marks).tobytes(), digest_size=8).hexdigest() if marks else None


class Retracing:
    def __init__(self, guard: Guard) -> None:
        self.digests: dict[str, int] = {}  # of the attempts' first batches, with their steps
        self.epochs = False  # the data has come round without a restart
        self.notes: dict[str, str] = {}  # by topic
        self._guard, self._room = guard, _KEPT
        self._earlier: dict[str, int] = {}
        self._bad: dict[int, Facts] = {}
        self._again: dict[int, int] = {}  # for a step of this attempt, the earlier one with its batch
        self._marks: set[float] = set()  # of the first rows
        self._looks = self._first = self._returned = 0

    def resume(self, past: Past, step: int) -> None:
        self._first, self.epochs = step, past.attempt.epochs
        self._earlier = {digest: at for digest, at in past.attempt.batch_digests.items() if at < step}
        self.digests = dict(list(self._earlier.items())[: 3 * _KEPT])
        self._bad, self._room = bad_steps(past), len(self.digests) + _KEPT

    def add(self, look: Look) -> None:
        self._looks += 1
        if (before := self._bad.pop(look.step, None)) is not None:
            self._tell(f"step {look.step}", self._second_look(look, before))
        if self.epochs or (look.unusual and self._looks > _OPENING) or not _own(look):
            return
        marks = {mark for batch in _own(look) for mark in _marks(batch).tolist()}
        self._returned += len(marks & self._marks)
        self.epochs = self._returned >= _SURE
        if self._looks > _OPENING or (digest := digest_of(look)) is None:
            return
        if len(self._marks) < _MOST_MARKS:
            self._marks |= marks
        if len(self.digests) < self._room:
            self.digests.setdefault(digest, look.step)
        if (earlier := self._earlier.pop(digest, None)) is not None:
            self._again[look.step] = earlier
            if len(self._again) == _SURE and not self.epochs:
                now, then = min(self._again.items())
                self._tell(
                    REPEATS,
                    f"The run resumed at step {self._first:,}, and repeats its data: step {now:,} has the same "
                    f"batch as step {then:,}. Unless a new epoch begins there, restore the loader's position "
                    "and the random state, or skip the batches that are done.",
                )

    def _second_look(self, look: Look, before: Facts) -> str:
        digest, loss = digest_of(look), before.get("loss_before")
        known = digest is not None and before.get("digest") is not None
        same = known and digest == before["digest"]
        batch = "the same batch" if same else "another batch" if known else "a batch that cannot be compared"
        step = f"Step {look.step:,}, which was not finite before the restart,"
        if look.nonfinite:
            cause = (
                "the data or the code" if same else "the code or the weights" if known else "no passing fault"
            )
            where = f" {look.operation}" if look.operation else ""
            return f"{step} went bad again, on {batch}. That points to {cause}.{where}"
        if not same:
            return f"{step} was sound this time, on {batch}. That does not decide the cause."
        alike = None not in (loss, look.loss_before) and math.isclose(
            loss or 0, look.loss_before or 0, rel_tol=_SAME_LOSS
        )
        if not (alike or look.step == self._first):
            return f"{step} was sound this time, on the same batch but other weights. That does not decide the cause."
        return f"{step} was sound this time, on the same batch and weights. {NOT_REPRODUCED}"

    def _tell(self, topic: str, note: str) -> None:
        self.notes[topic] = note
        self._guard.status.say_once(topic, note)


def _own(look: Look) -> list[Glimpse]:
    """A loader's batches, if there are any: what the model is fed may have random changes."""
    batches = [one for one in look.batches if one.tensors]
    return [one for one in batches if one.loaded] or batches


def _marks(batch: Glimpse) -> np.ndarray:
    columns: Iterable[np.ndarray] = (one.values.reshape(3, -1)[2] for one in batch.tensors)
    known = [column[~np.isnan(column)] for column in columns]
    count = min(map(len, known))
    return np.nan_to_num(np.sum([column[:count] for column in known], axis=0))  # type: ignore[no-any-return]
