"""The recent times of a step's parts, to tell which of them have grown."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from gradlens_otel.catalog.parts import PART_COLUMNS
from gradlens_otel.records import Recompiles

_KEPT_BLOCKS = 200
_USUAL_BLOCKS = 25
_MEASURED = 0.9  # of the steps, on both sides, for a part that some steps lack altogether to be compared
_ALWAYS_THERE = ("forward", "backward", "other")  # unless they could not be told apart. Others may be none


class StepParts:
    def __init__(self) -> None:
        self._blocks: deque[tuple[int, np.ndarray]] = deque(maxlen=_KEPT_BLOCKS)  # each with its first step
        self._recompiles: deque[tuple[int, Recompiles]] = deque(maxlen=1000)

    def add(self, start: int, steps: Sequence[Mapping[str, float]]) -> None:
        if any(steps):
            rows = [list(map(parts.get, PART_COLUMNS)) for parts in steps]
            self._blocks.append((start, np.array(rows, np.float32)))

    def add_recompiles(self, step: int, recompiles: Recompiles) -> None:
        self._recompiles.append((step, recompiles))

    def changes(self, onset: int, on_average: bool) -> dict[str, list[float]]:
        """Each part's seconds in a step before the onset, and since.

        Where all steps are slower, these are medians, so that a pause that the run has always had is not blamed.
        """
        before = [rows for start, rows in self._blocks if start < onset]
        after = [rows for start, rows in self._blocks if start >= onset]
        if not before or not after:
            return {}
        before = before[len(before) > 2 :][-max(_USUAL_BLOCKS, len(after)) :]  # the first may be the warm-up
        sides, found = (np.concatenate(before), np.concatenate(after)), {}
        for place, part in enumerate(PART_COLUMNS):
            columns = [side[:, place] for side in sides]
            known = [~np.isnan(column) for column in columns]
            if part in _ALWAYS_THERE and min(one.mean() for one in known) < _MEASURED:
                continue
            # The wait for ranks is partly sampled, and so comes in lumps.
            usual = np.mean if on_average or part == "ranks" else np.median
            found[part] = [float(usual(np.nan_to_num(column))) for column in columns]
        return found

    def recompiles(self, since: int) -> Recompiles:
        found = Recompiles()
        for step, recompiles in self._recompiles:
            found = recompiles.after(found) if step >= since else found
        return found
