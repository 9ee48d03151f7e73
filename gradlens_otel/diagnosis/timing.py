"""Where a run's time went, and which part holds it back."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradlens_otel.catalog.parts import (
    CHECKPOINT,
    COMPILE,
    DATA,
    EVAL,
    FORWARD,
    GC,
    INNER_PARTS,
    OTHER,
    RANKS,
    STEP_PARTS,
)
from gradlens_otel.diagnosis.advice import Use, advice_on, further_advice
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.records import Floats, TimeFacts

MUCH = 0.25  # of the time. When that much is lost, there is a bottleneck
_UNSPLIT = 0.05  # of the steps' time. With more, a total of `forward` or `other` would be too small
_SLIGHT = 0.005  # of the time, below which an inner part or a rest gets no row
_LEAST_TOLD = 1.0  # seconds that were lost, for `explain` to speak of them
_MOST_STEPS = 500_000  # the latest, for the median


@dataclass(frozen=True, repr=False)
class TimeReport:
    """A part that was not measured is not in `seconds`. docs/timing.md says what each holds."""

    seconds: dict[str, float] = field(default_factory=dict)
    step_seconds: float | None = None  # the median
    bottleneck: str | None = None
    advice: str = ""
    steps: int = 0  # that were timed
    total_seconds: float = 0.0  # of those steps, and of the phases beside them
    lost_seconds: float = 0.0

    @property
    def is_worth_telling(self) -> bool:
        return self.bottleneck is not None and self.lost_seconds >= _LEAST_TOLD

    def rows(self) -> Iterator[tuple[str, float]]:
        """Those that add up to the total, and then those that lie inside them."""
        outer = {part: spent for part, spent in self.seconds.items() if part not in INNER_PARTS}
        yield from ((part, outer[part]) for part in STEP_PARTS if part in outer)
        if (rest := self.total_seconds - sum(outer.values())) > _SLIGHT * self.total_seconds:
            yield "not told apart", rest
        yield from ((part, spent) for part, spent in outer.items() if part not in STEP_PARTS)
        yield from ((f"of which {part}", self.seconds[part]) for part in INNER_PARTS if part in self.seconds)

    def table(self) -> list[tuple[str, str, str, float]]:
        """Each of those with its time in all and by the step, and its share."""
        rows = list(self.rows()) if self.steps and self.total_seconds else []
        rows = [
            row for row in rows if not row[0].startswith("of which") or row[1] > _SLIGHT * self.total_seconds
        ]
        return [
            (part, span(spent), span(spent / self.steps), spent / self.total_seconds) for part, spent in rows
        ]

    def headline(self) -> str:
        if self.bottleneck is None:
            return ""
        share = self.lost_seconds / self.total_seconds
        return f"Bottleneck: {self.bottleneck}. In all, {share:.0%} of the time is lost."

    def __repr__(self) -> str:
        median = "" if self.step_seconds is None else f"The median step takes {span(self.step_seconds)}."
        if not (rows := self.table()):
            return (
                f"{median} The run holds no times of its parts." if median else "No step has been timed yet."
            )
        width = max(len(row[0]) for row in rows)
        lines = [f"{'':{width}}  {'in all':>9}  {'a step':>9}  share"]
        lines += [f"{part:{width}}  {whole:>9}  {each:>9}  {share:5.0%}" for part, whole, each, share in rows]
        ending = " ".join(filter(None, [median, self.headline(), self.advice]))
        return "\n".join([*lines, "", textwrap.fill(ending, 118, break_on_hyphens=False)])


def span(seconds: float) -> str:
    for unit, size, least in (("h", 3600, 7200), ("min", 60, 600), ("s", 1, 0.9995)):
        if seconds >= least:
            return f"{seconds / size:.3g} {unit}" if seconds < 999 * size else f"{seconds / size:,.0f} {unit}"
    return f"{1000 * seconds:.3g} ms" if seconds >= 1e-5 else "0 ms"


def timing_of(use: Use, step_seconds: float | None, peers: Mapping[int, Use] | None = None) -> TimeReport:
    """`peers` are the other ranks."""
    seconds, facts = dict(use.seconds), use.facts
    if sum(seconds.get(part, 0.0) for part in STEP_PARTS) < (1 - _UNSPLIT) * facts.seconds:
        seconds = {part: spent for part, spent in seconds.items() if part not in (FORWARD, OTHER)}
    total = facts.seconds + sum(
        spent for part, spent in seconds.items() if part not in (*STEP_PARTS, *INNER_PARTS)
    )
    if not facts.steps or total <= 0:
        return TimeReport(seconds, step_seconds)
    lost = {part: seconds.get(part, 0.0) for part in (DATA, *INNER_PARTS, EVAL, CHECKPOINT)}
    # The loop's own code is no loss until there is much of it, nor where it plays an environment.
    own = seconds.get(OTHER, 0.0) - lost[COMPILE] - lost[GC] - lost[RANKS]
    lost[OTHER] = own if own >= MUCH * total and not facts.rolls_out else 0.0
    whole = min(total, sum(lost.values()))
    bottleneck = max(lost, key=lost.__getitem__) if whole >= MUCH * total else None
    use = Use(seconds, facts)
    advice = [] if bottleneck is None else list(advice_on(bottleneck, use, total, peers or {}))
    advice += further_advice(bottleneck, use)
    return TimeReport(seconds, step_seconds, bottleneck, " ".join(advice), facts.steps, total, whole)


def stored_timing(reader: Reader, peers: Sequence[Reader] = (), with_median: bool = True) -> TimeReport:
    """Only the median needs the steps to be read."""
    steps = step_times(reader) if with_median else ()
    others = {peer.attempt.rank: _use_of(peer) for peer in peers}
    return timing_of(_use_of(reader), float(np.median(steps)) if len(steps) else None, others)


def step_times(reader: Reader) -> Floats:
    """Of the latest steps. Those that were thinned to their extremes would give a wrong median."""
    last = reader.stepped.last_step or 0
    table = reader.not_redone(STEPS, ("step_seconds",), (last - _MOST_STEPS, np.inf), thinned=False)
    seconds = table.column("step_seconds")
    return seconds[np.isfinite(seconds)]


def _use_of(reader: Reader) -> Use:
    """Over all attempts, with the set-up of the last."""
    seconds: dict[str, float] = {}
    facts = TimeFacts()
    for attempt in reader.chain:
        seconds |= {part: seconds.get(part, 0.0) + spent for part, spent in attempt.part_seconds.items()}
        if (later := TimeFacts.of(attempt.time_facts)).steps:
            sums = ("steps", "seconds", "epoch_start", "padding", "positions")
            both = later.recompiles.after(facts.recompiles)
            facts = later._replace(**{name: getattr(facts, name) + getattr(later, name) for name in sums})
            facts = facts._replace(
                recompile_count=both.times, recompile_reason=both.reason, gave_up=both.gave_up
            )
    return Use(seconds, facts)
