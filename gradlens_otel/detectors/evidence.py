"""What changed around an incident, read from its recording."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradlens_otel.history.store.batch import Recording
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import EMPTY, StepTable, measured, middle, nonfinite
from gradlens_otel.records import Facts, Floats, Incident

RATE_JUMP = 2.5  # from one step to the next; a linear warm-up doubles at most
_RATE_MEMORY = 100  # steps before the onset in which a change of the rate may still be its cause
_MOVED = 10.0  # times a layer's usual gradient norm, or its usual output
_WEIGHT_JUMP = 3.0
_ALIGNED = 0.8
_USUAL_VALUES, _LEAST_VALUES, _LAST_VALUES, _LEAD_STEPS = 50, 5, 3, 10  # before the onset
_RATE_CLIMB, _OPPOSED = 1.5, 0.5  # times the first rate; minus the cosine of a zigzag
_PILE_COSINES, _PILE_NORMS = 4, 3  # the least that show a pile
_PILE_STEP, _PILE_STEP_POWER = 4, 0.75  # its largest step: as a factor, and as a power of the whole growth
_LEAP_LOSSES, _LEAP_DEVIATIONS, _LEAP_SHARE = 10, 6, 0.2
_NEGLIGIBLE = 1e-6  # of the largest layer's gradient
_LAYERS_PER_JUMP = 10


class Shift(NamedTuple):
    step: int  # at which it showed
    before: float
    after: float
    layer: str | None = None
    group: int | None = None  # of an optimizer, whose learning rate is not the largest

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else float("inf")


@dataclass
class Evidence:
    """Each property is None, or empty, if the recording does not show it."""

    incident: Incident
    facts: Facts
    recording: Recording
    latest: StepTable = EMPTY  # the run's last steps
    rank: int = 0
    own_losses: Mapping[int, bool] = field(default_factory=dict)  # by rank: was its loss off at the onset?
    ended: bool = False  # the run has

    def between(self, column: str, first: float = -np.inf, last: float = np.inf) -> tuple[Floats, Floats]:
        """The steps at which a whole-model figure was measured, and its values."""
        table = self.recording.get(STEPS, EMPTY)
        values = table.column(column)
        chosen = measured(values) & (table.steps >= first) & (table.steps <= last)
        return table.steps[chosen], values[chosen]

    def before(self, column: str) -> Floats:
        return self.between(column, last=self.incident.step - 1)[1]

    def during(self, column: str) -> Floats:
        return self.between(column, self.incident.step, self.incident.detected_step)[1]

    def usual(self, column: str) -> float | None:
        return middle(self.before(column)[-_USUAL_VALUES:])

    @cached_property
    def rate_jump(self) -> Shift | None:
        first = self.incident.step - _RATE_MEMORY
        steps, rates = self.between("learning_rate", first, self.incident.detected_step)
        jumps = np.flatnonzero((rates[1:] > RATE_JUMP * rates[:-1]) & (rates[:-1] > 0))
        if not len(jumps):
            for step, before, after, group in self.facts.get("group_jumps", ()):
                if first < step <= self.incident.detected_step:
                    return Shift(step, before, after, group=group)
            return None
        return Shift(int(steps[jumps[0] + 1]), float(rates[jumps[0]]), float(rates[jumps[0] :].max()))

    @cached_property
    def rate_climb(self) -> Shift | None:
        """The rate had been rising, to a height that the recording had not seen before."""
        steps, rates = self.between("learning_rate", last=self.incident.step)
        highest = len(rates) >= _LEAST_VALUES and not rates[-1] < rates.max()
        if not highest or rates[-1] <= rates[-_LAST_VALUES] or rates[-1] < _RATE_CLIMB * rates[0]:
            return None
        return Shift(int(steps[0]), float(rates[0]), float(rates[-1]))

    @cached_property
    def piling_since(self) -> int | None:
        """Since when each gradient has been the last one plus a little, if that lasted to the detection."""
        if self.facts.get("gradients_kept") is False:  # an older store does not say
            return None
        steps, cosines = self.between("gradient_cosine", last=self.incident.detected_step)
        turns = np.flatnonzero(~(cosines > _ALIGNED))
        first = turns[-1] + 1 if len(turns) else 0
        if len(cosines) - first < _PILE_COSINES:
            return None
        norms = self.between("grad_norm", steps[first] - 1, self.incident.detected_step)[1]
        if len(norms) < _PILE_NORMS or not norms[-1] > 2 * norms[0] > 0:
            return None
        # Full-batch descent keeps its direction too, but it does not grow little by little.
        gradual = (norms[1:] / norms[:-1]).max() < min(_PILE_STEP, (norms[-1] / norms[0]) ** _PILE_STEP_POWER)
        return int(steps[first]) if gradual else None

    @cached_property
    def zigzags(self) -> bool:
        first, last = self.incident.step - _LEAD_STEPS, self.incident.detected_step
        cosines = self.between("gradient_cosine", first, last)[1]
        return len(cosines) >= _LEAST_VALUES and (middle(cosines) or 0) < -_OPPOSED

    @cached_property
    def loss_leap(self) -> Shift | None:
        """The loss was as usual up to the onset, and far from it in the very next step."""
        before, during = self.before("loss")[-_USUAL_VALUES:], self.during("loss")
        if len(before) < _LEAP_LOSSES or not len(during) or (usual := middle(before)) is None:
            return None
        margin = max(_LEAP_DEVIATIONS * (middle(np.abs(before - usual)) or 0), _LEAP_SHARE * abs(usual))
        calm = (np.abs(before[-_LAST_VALUES:] - usual) < margin).all()
        leapt = calm and during[0] > usual + margin
        return Shift(self.incident.step, usual, float(during[0])) if leapt else None

    @cached_property
    def rose_before(self) -> bool:
        """The gradient had already grown far in the last steps before the onset."""
        norms = self.before("grad_norm")
        usual = middle(norms[: max(1, len(norms) // 2)])
        return bool(usual and (norms[-_LAST_VALUES:] > _MOVED * usual).any())

    @cached_property
    def first_to_move(self) -> tuple[int, list[str], int] | None:
        """The step, the layers whose gradients left their range in it, furthest first, and how many there are."""
        table, onset = self.recording.get("gradient_norm", EMPTY), self.incident.step
        calm = table.rows(table.steps < onset - _LEAD_STEPS).values[:, -_USUAL_VALUES:]
        if calm.shape[1] < _LEAST_VALUES:
            return None
        calm = np.where(np.isfinite(calm), calm, 0)
        limit = np.maximum(_MOVED * np.median(calm, axis=1), 2 * calm.max(axis=1))
        limit = np.where(limit > _NEGLIGIBLE * limit.max(), limit, np.inf)  # below that lies rounding error
        first, last = onset - _LEAD_STEPS, self.incident.detected_step
        later = table.rows((table.steps >= first) & (table.steps <= last))
        ratios = np.where(nonfinite(later.values), np.inf, later.values / limit[:, None])
        rows = np.flatnonzero((ratios > 1).any(axis=0))
        if not len(rows):
            return None
        row = ratios[:, rows[0]]
        moved = sorted(np.flatnonzero(row > 1), key=lambda place: -row[place])
        return int(later.steps[rows[0]]), [table.columns[place] for place in moved], len(table.columns)

    def changes(self, series: str) -> list[Shift]:
        """Of each layer, in model order: from its last sample before the onset to its first from then on."""
        table, found = self.recording.get(series, EMPTY), []
        for layer, values in zip(table.columns, table.values, strict=True):
            known = measured(values)
            before = np.flatnonzero(known & (table.steps < self.incident.step))
            after = np.flatnonzero(known & (table.steps >= self.incident.step))
            if len(before) and len(after):
                step = int(table.steps[after[0]])
                found.append(Shift(step, values.item(before[-1]), values.item(after[0]), layer))
        return found

    @cached_property
    def weight_jump(self) -> Shift | None:
        """One layer's weights grew abruptly, and most others' did not."""
        changes = [one for one in self.changes("weight_norm") if one.before > 0 and np.isfinite(one.after)]
        grown = [one for one in changes if one.factor > _WEIGHT_JUMP]
        few = 0 < len(grown) <= max(1, len(changes) // _LAYERS_PER_JUMP)
        return max(grown, key=lambda one: one.factor) if few else None

    @cached_property
    def update_change(self) -> Shift | None:
        """Of the median layer."""
        changes = [one for one in self.changes("update_ratio") if one.before > 0 and np.isfinite(one.after)]
        return sorted(changes, key=lambda one: one.factor)[len(changes) // 2] if changes else None

    @cached_property
    def output_jump(self) -> Shift | None:
        changes = self.changes("activation_rms")
        return next((one for one in changes if one.before > 0 and one.factor > _MOVED), None)

    def last_of(self, series: str) -> dict[str, float]:
        """Each layer's last sample up to the detection."""
        table = self.recording.get(series, EMPTY)
        table = table.rows(table.steps <= self.incident.detected_step)
        known = (values[measured(values)] for values in table.values)
        return {layer: float(one[-1]) for layer, one in zip(table.columns, known, strict=True) if len(one)}

    @property
    def odd_ranks(self) -> list[int]:
        """The ranks whose loss was off at the onset, unless all were."""
        odd = [rank for rank, off in self.own_losses.items() if off]
        return sorted(odd) if len(odd) < len(self.own_losses) else []
