"""Holds the detectors and the published rules against labelled logs and generated runs."""

import csv
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.detection.healthy import generate
from benchmarks.detection.published import RULES, Alarms
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.history.logs import Log
from gradlens_otel.records import Incident, Sample

OURS = "gradlens-otel"
_PAGE_ROWS, _WARNING_ROWS = 10, 50
_QUIET_ROWS = 30  # alarms closer together than this are one page


def judged(samples: Iterable[Sample]) -> list[Incident]:
    detection = Detection()
    for sample in samples:
        detection.observe(sample)
    return detection.incidents()


def score_logs(folder: Path) -> tuple[Counter[tuple[str, str]], list[str]]:
    """Counts by rule and outcome, and a line for each file that the detectors got wrong."""
    counts: Counter[tuple[str, str]] = Counter()
    wrong = []
    with (folder / "labels.tsv").open(encoding="utf-8") as file:
        labels = list(csv.DictReader(file, delimiter="\t"))
    for entry in labels:
        samples, label = list(Log(folder / entry["file"])), entry["label"]
        incidents, steps = judged(samples), [sample.step for sample in samples]
        pages = [incident for incident in incidents if incident.severity == "critical"]
        alarms = _alarms(samples) | {OURS: _open(pages, steps)}
        counts["all", label] += 1
        right = True
        if label == "calm":
            counts.update((rule, "false") for rule, rows in alarms.items() if rows.any())
            counts.update((OURS, f"calm {incident.severity}") for incident in incidents)
            counts["all", "calm rows"] += len(samples)
            right = not pages
        elif label == "critical":
            near = _near(steps, int(entry["step"]), _PAGE_ROWS)
            counts.update((rule, "caught") for rule, rows in alarms.items() if rows[near].any())
            right = bool(alarms[OURS][near].any())
        elif label == "warning":
            near, kind = _near(steps, int(entry["step"]), _WARNING_ROWS), entry["note"].partition(":")[0]
            right = any(
                incident.kind == kind
                and incident.severity != "info"
                and incident.detected_step in steps[near]
                for incident in incidents
            )
            counts[OURS, "warned"] += right
        if not right:
            wrong.append(f"{entry['file']}: labelled {label} {entry['step']}")
    return counts, wrong


def score_healthy(kind: str, steps: int, first_seed: int) -> Counter[str]:
    """Pages by rule, and our warnings, in `steps` steps: half in two long runs and half in 50 short ones."""
    counts: Counter[str] = Counter()
    for seed, length in enumerate([steps // 4] * 2 + [steps // 100] * 50, first_seed):
        samples = list(generate(kind, length, seed))
        severities = [incident.severity for incident in judged(samples)]
        counts[OURS] += severities.count("critical")
        counts["warnings"] += severities.count("warning")
        for rule, alarms in _alarms(samples).items():
            counts[rule] += int((np.diff(np.flatnonzero(alarms), prepend=-np.inf) > _QUIET_ROWS).sum())
    return counts


def _alarms(samples: list[Sample]) -> dict[str, Alarms]:
    losses = np.array([sample.loss for sample in samples], dtype=float)
    norms = np.array([sample.gradient_norm for sample in samples], dtype=float)
    return {name: rule(losses, norms) for name, rule in RULES.items()}


def _open(incidents: list[Incident], steps: list[int]) -> Alarms:
    """From when each was detected, not from the onset that it gives in hindsight."""
    rows = np.zeros(len(steps), dtype=bool)
    for incident in incidents:
        end = None if incident.resolved_step is None else bisect_left(steps, incident.resolved_step)
        rows[bisect_left(steps, incident.detected_step) : end] = True
    return rows


def _near(steps: list[int], step: int, rows: int) -> slice:
    row = bisect_left(steps, step)
    return slice(max(row - rows, 0), row + rows + 1)
