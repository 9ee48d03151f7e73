"""Changes the record of an attempt whose process is gone."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from gradlens_otel.history.store import schema
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.claim import Claim
from gradlens_otel.history.store.reader import Reader, attempt_in
from gradlens_otel.records import Checkpoint

_DYING_SECONDS = 3.0  # for which a killed process's last thread may still hold the claim


def attempt_since(file: Path, started: float) -> int | None:
    """The file's last attempt, if it is no older than that."""
    try:
        last = Reader(file).attempt
    except schema.StoreError:
        return None
    return last.number if last.started >= started else None


def amend(
    file: Path, number: int, change: Callable[[Attempt], Attempt], checkpoints: Sequence[Checkpoint] = ()
) -> None:
    claim = _claimed(file)
    try:
        with closing(schema.connect(file, "rw", timeout=5.0)) as db:
            db.execute("BEGIN IMMEDIATE")
            schema.check(db, file)
            (text,) = db.execute("SELECT record FROM attempts WHERE id = ?", (number,)).fetchone()
            record = json.loads(text) | vars(change(attempt_in(text, number)))
            db.execute("UPDATE attempts SET record = ? WHERE id = ?", (json.dumps(record), number))
            for one in checkpoints:
                db.execute(
                    "REPLACE INTO checkpoints VALUES (?, ?, ?)", (number, one.time, json.dumps(vars(one)))
                )
            db.execute("COMMIT")
    finally:
        claim.release()


def _claimed(file: Path) -> Claim:
    deadline = time.monotonic() + _DYING_SECONDS
    while True:
        try:
            return Claim(file)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
