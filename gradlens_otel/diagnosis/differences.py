"""How one stored run differs from another: in speed, in memory, and in where it goes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from gradlens_otel.catalog import DEVICE_BYTES, HOST_BYTES
from gradlens_otel.diagnosis.comparison import Comparison, compare
from gradlens_otel.diagnosis.timing import span, step_times, stored_timing
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.records import Floats, named

LEAST_STEPS = 10  # that were timed in each run, for their speeds to be compared
_STRETCHES, _WARM_UP = 16, 20
_SURE = 2.0  # standard errors
_FIGURES = {"loss": "losses", "grad_norm": "gradient norms"}

Pair = tuple[float | None, float | None]  # of A and of B; None if it was not measured


class Pace(NamedTuple):
    """By how many per cent B's steps take longer, and the range that their noise leaves."""

    percent: float
    least: float
    most: float

    def exceeds(self, limit: float) -> bool:
        """To ask that all of the limit lie beyond the noise would let slower runs pass on a busy machine."""
        return self.percent > limit and self.least > limit / 2


@dataclass(frozen=True)
class Differences:
    runs: tuple[str, str]
    step_seconds: Pair  # medians
    slowdown: Pace | None
    parts: dict[str, Pair]  # seconds, by the step
    memory: dict[str, Pair]  # the most bytes
    course: Comparison

    def is_slower(self, percent: float) -> bool:
        if self.slowdown is None:
            raise ValueError(
                f"The speeds cannot be compared, since a run has fewer than {LEAST_STEPS} timed steps."
            )
        return self.slowdown.exceeds(percent)

    def as_json(self) -> dict[str, Any]:
        course, content = self.course, asdict(self)
        del content["course"]
        return content | {
            "slowdown": self.slowdown and self.slowdown._asdict(),
            "shared_steps": course.shared_steps,
            "parting": course.parting
            and course.parting._asdict() | {"layer": course.layer and course.layer[0]},
            "settings": {name: pair for name, *pair in course.settings},
        }

    def __str__(self) -> str:
        rows = [("", "A", "B", ""), _row("median step", self.step_seconds, span)]
        rows += [_row(part, pair, span) for part, pair in self.parts.items()]
        rows += [
            _row(f"{name} memory", pair, lambda size: f"{size / 1e6:,.0f} MB")
            for name, pair in self.memory.items()
        ]
        rows += [(name, a or "-", b or "-", "") for name, a, b in self.course.settings]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            f"{n:{widths[0]}}  {a:>{widths[1]}}  {b:>{widths[2]}}  {c:>{widths[3]}}".rstrip()
            for n, a, b, c in rows
        ]
        return "\n".join(
            [f"A is {self.runs[0]}, and B is {self.runs[1]}.", "", *table, "", *self._sentences()]
        )

    def _sentences(self) -> Iterator[str]:
        if (pace := self.slowdown) is None:
            yield f"A run has fewer than {LEAST_STEPS} timed steps, so their speeds are not compared."
        elif pace.least <= 0 <= pace.most:
            yield f"B's steps take as long as A's, within their noise ({pace.least:+.1f}% to {pace.most:+.1f}%)."
        else:
            how = f"{abs(pace.percent):.1f}% {'more' if pace.percent > 0 else 'less'} time"
            yield f"B's steps take {how} than A's ({pace.least:+.1f}% to {pace.most:+.1f}%)."
        shared, parting, layer, _ = self.course
        if not shared:
            yield "They have no step in common."
        elif parting is None:
            yield f"Their losses do not part in the {shared:,} steps that both have made."
        elif parting.exact:
            yield f"They are the same up to step {parting.step:,}, where the {_FIGURES[parting.figure]} first differ."
        else:
            where = f"The {_FIGURES[parting.figure]} part beyond their noise at step {parting.step:,}."
            yield f"They differ from the start. {where}"
        if layer is not None:
            yield f"The gradient differs most in {named(layer[0])}, at step {layer[1]:,}."


def differences(a: Reader, b: Reader) -> Differences:
    one, other = timings = stored_timing(a), stored_timing(b)
    ours, theirs = (
        {part: spent / timing.steps for part, spent in timing.rows() if timing.steps} for timing in timings
    )
    parts = {part.removeprefix("of which "): (ours.get(part), theirs.get(part)) for part in ours | theirs}
    first, second = (timing.total_seconds / timing.steps if timing.steps else None for timing in timings)
    parts |= {"all, with phases": (first, second)} if first or second else {}
    peaks = {"host": HOST_BYTES.column, "device": DEVICE_BYTES.column}
    memory = {name: (_peak(a, column), _peak(b, column)) for name, column in peaks.items()}
    return Differences(
        (a.attempt.run, b.attempt.run),
        (one.step_seconds, other.step_seconds),
        pace_of(step_times(a), step_times(b)),
        parts,
        {name: pair for name, pair in memory.items() if any(pair)},
        compare(a, b),
    )


def pace_of(a: Floats, b: Floats) -> Pace | None:
    if min(len(a), len(b)) < LEAST_STEPS:
        return None
    (ours, our_noise), (theirs, their_noise) = _mean_step(a), _mean_step(b)
    ratio, margin = theirs / ours, math.exp(_SURE * math.hypot(our_noise, their_noise))
    return Pace(*(100 * (one - 1) for one in (ratio, ratio / margin, ratio * margin)))


def _mean_step(seconds: Floats) -> tuple[float, float]:
    """The mean, without the warm-up and the one longest step, and its standard error as a share.

    That error comes from the medians of stretches. So the host's busy spell is noise, and pauses that recur are not.
    """
    seconds = seconds[min(_WARM_UP, len(seconds) // 10) :]
    seconds = np.delete(seconds, seconds.argmax())
    medians = [np.median(one) for one in np.array_split(seconds, min(_STRETCHES, len(seconds)))]
    mean = max(float(seconds.mean()), math.ulp(1.0))
    return mean, float(np.std(medians, ddof=1)) / math.sqrt(len(medians)) / mean


def _peak(reader: Reader, column: str) -> float | None:
    values = reader.not_redone(STEPS, (column,), most_rows=100_000).column(column)
    return float(known.max()) if len(known := values[np.isfinite(values)]) else None


def _row(name: str, pair: Pair, shown: Callable[[float], str]) -> tuple[str, str, str, str]:
    a, b = pair
    change = f"{b / a - 1:+.0%}" if a and b and shown(0) not in (shown(a), shown(b)) else ""
    return name, "-" if a is None else shown(a), "-" if b is None else shown(b), change
