"""A line for each run of a directory, with the verdict that every other surface gives."""

import contextlib
import math
from collections import Counter
from pathlib import Path
from typing import Any

from gradlens_otel.catalog import LEVELS, SEVERITIES
from gradlens_otel.diagnosis.stored import incidents_of, peers_of, stored_verdict
from gradlens_otel.history.store.reader import Reader, rank_files
from gradlens_otel.history.store.reading import kept_open
from gradlens_otel.history.store.schema import STEPS, StoreError
from gradlens_otel.history.store.tables import measured

Row = dict[str, Any]

_EMPTY: Row = dict.fromkeys(
    ("step", "loss", "loss_is_finite", "objective", "objective_value", "incident", "last_seen")
)


class Listing:
    """A directory of runs, or one run's folder. A run that has ended is read again only if its files change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[str, tuple[object, Row]] = {}

    def folders(self) -> dict[str, Path]:
        if rank_files(self._path):
            return {self._path.resolve().name: self._path}
        return {folder.name: folder for folder in self._path.iterdir()}

    def rows(self) -> list[Row]:
        """Trouble first, then running ones, then the latest."""
        known: dict[str, tuple[object, Row]] = {}
        for name, folder in self.folders().items():
            with contextlib.suppress(OSError):  # it is no folder
                if files := list(rank_files(folder).values()):
                    version = [(found.st_mtime_ns, found.st_size) for found in map(Path.stat, files)]
                    was, row = self._known.get(name, (None, {}))
                    stands = (
                        was == version and row["state"] not in ("running", "unreadable") and len(files) == 1
                    )
                    known[name] = (
                        version,
                        row if stands else {"name": name, "alone": folder == self._path} | _row(files[0]),
                    )
        self._known = known
        counts = Counter(row["run"] for _, row in known.values())  # runs of one name go by their folders
        rows = (
            row | {"shown_as": row["name" if counts[row["run"]] > 1 else "run"]} for _, row in known.values()
        )
        return sorted(rows, key=_urgency, reverse=True)


def _urgency(row: Row) -> tuple[int, bool, float]:
    return LEVELS.index(row["verdict"]), row["state"] == "running", row["last_seen"] or 0.0


def _row(file: Path) -> Row:
    try:
        with kept_open(file):
            reader = Reader(file)
            seen = incidents_of(reader, peers := peers_of(reader))
            verdict, last = stored_verdict(reader, peers, seen), reader.stepped.last_step
            losses = reader.not_redone(STEPS, ("loss",), ((last or 0) - 50, last or 0)).column("loss")
    except StoreError as error:
        said = {"state": "unreadable", "verdict": "unknown", "headline": str(error)}
        return {"run": file.parent.name, **said, **_EMPTY, "open_incidents": [], "labels": {}, "attempts": 0}
    attempt, serious = (
        reader.attempt,
        [one.stored.incident for one in seen if one.stored.incident.severity != "info"],
    )
    worst = max(
        serious, key=lambda one: (one.resolved_step is None, SEVERITIES.index(one.severity)), default=None
    )
    loss = next(reversed(losses[measured(losses)].tolist()), None)
    return {
        "run": attempt.run,
        "state": attempt.state,
        "verdict": verdict.level,
        "headline": verdict.headline,
        "step": last,
        "loss": loss,
        "loss_is_finite": None if loss is None else math.isfinite(loss),  # JSON has no NaN
        "objective": reader.stepped.objective,
        "objective_value": reader.stepped.objective_value,
        "incident": worst and {name: getattr(worst, name) for name in ("kind", "severity", "step", "layer")},
        "open_incidents": [one.kind for one in serious if one.resolved_step is None],
        "labels": attempt.labels,
        "attempts": len(reader.attempts),
        "last_seen": attempt.updated,
    }
