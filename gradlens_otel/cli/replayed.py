"""A log or a stored run, put through the detectors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np

from gradlens_otel.catalog import TRAININGS
from gradlens_otel.detectors.baselines.series import ARMED_AFTER
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.warm_restarts import WarmRestarts
from gradlens_otel.history.logs import MEASURED, Log, LoggedRun, Restarts
from gradlens_otel.history.store.reader import Reader, locate
from gradlens_otel.history.store.samples import samples_of
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.records import Incident, LoopEvidence

_BATCH = 128  # samples


@dataclass
class Replayed:
    detection: Detection
    name: str | None = None  # of a run among the several in a chart
    rows: int = 0
    sources: str = ""  # what was read
    notes: list[str] = field(default_factory=list)
    warm_restarts: WarmRestarts = field(default_factory=WarmRestarts)

    def incidents(self) -> list[Incident]:
        return list(map(self.warm_restarts.review, self.detection.incidents()))


@np.errstate(all="ignore")
def of_stored(folder: Path, detection: Detection) -> Replayed:
    reader = Reader(locate(folder))
    parts, thinned = reader.parts(STEPS, thinned=False), reader.thinned_until()
    for place, (attempt, table) in enumerate(parts):
        if place:
            detection.resume(detection.state(), int(table.steps[0]), attempt.counts_on)
        training = next((one for one in TRAININGS if one == attempt.training), None)
        loop = LoopEvidence(training, frozenset(["density"] if attempt.annealed else []))
        for sample in samples_of(table):
            sample.loop = loop
            detection.observe_quietly(sample)
    if parts and parts[-1][0].state == "finished":
        detection.end()
    rows = sum(len(table.steps) for _, table in parts)
    replayed = Replayed(detection, None, rows, "the stored whole-model figures, and none of the layers'")
    if thinned is not None:
        replayed.notes.append(f"steps up to {thinned:,} were thinned to their extremes, and are left out.")
    return replayed


@np.errstate(all="ignore")
def of_log(log: Log, new_detection: Callable[[], Detection]) -> list[Replayed]:
    runs: dict[LoggedRun, tuple[Replayed, Restarts]] = {}
    samples = log.by_run()
    # Reading and judging each run faster when they do not take turns on every row.
    for run, sample in chain.from_iterable(iter(lambda: list(islice(samples, _BATCH)), [])):
        if run not in runs:
            runs[run] = Replayed(new_detection(), run.name), Restarts()
        replayed, restarts = runs[run]
        replayed.rows += 1
        if restarts.begins(sample):
            replayed.detection.rebaseline()
        replayed.detection.observe_quietly(sample)
        replayed.warm_restarts.add(sample)
    for run, (replayed, restarts) in runs.items():
        replayed.detection.end()
        replayed.sources, notes = _sources(run), replayed.notes
        if replayed.rows <= ARMED_AFTER:
            notes.append(f"has too few rows to judge a rise or a fall: a baseline takes {ARMED_AFTER}.")
        if log.cut:
            notes.append(f"{log.unit} {log.cut} is cut short, and was left out.")
        if restarts.count:
            held = restarts.count + 1
            notes.append(f"holds {held} runs that start from the first step; each has its own baseline.")
        if run.steps.counted_on:
            notes.append("its steps start again with each epoch, and are counted on from the first.")
        if (first := run.blanks.first) is not None:
            notes.append(f"the loss is empty from step {first:,} on, which is how pandas saves NaN.")
    return [runs[run][0] for run in sorted(runs, key=lambda run: run.name or "") if run.judged]


def _sources(run: LoggedRun) -> str:
    read = [f'{figure} from "{run.columns[figure]}"' for figure in MEASURED if figure in run.columns]
    if run.parts and "loss" not in run.columns:
        parts = ", ".join(f'"{name}"' for name in run.parts[:8]) + ", ..." * (len(run.parts) > 8)
        read.append(f"{'loss as the sum of' if run.summed else 'losses from'} {parts}")
    return (", ".join(read) or "no loss") + ("" if "step" in run.columns else "; steps are row numbers")
