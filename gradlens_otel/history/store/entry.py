"""A process's row in `attempts`, which it can tell from all others in any copy of the file."""

import json
import secrets
import sqlite3
from collections.abc import Callable

from gradlens_otel.history.store.batch import Attempt


class Entry:
    """The row's record has a field `entry`: the process's token, and how many rows it had made before."""

    def __init__(self) -> None:
        self.made = 0  # rows that were committed; more than one if a file was lost on the way
        self._token = secrets.token_hex(8)

    def write(self, db: sqlite3.Connection, attempt: Attempt, modules: Callable[[], int]) -> tuple[int, int]:
        """Gives the row's id, and what `made` is once this is committed."""
        number, count = self._find(db) or (None, self.made)
        record = vars(attempt) | {"entry": [self._token, count]}
        if count:  # the attempt that it resumes is in another file
            record |= {"continues": None, "counts_on": False}
        if number is None:
            values = (modules(), json.dumps(record))
            number = db.execute("INSERT INTO attempts VALUES (NULL, ?, ?)", values).lastrowid or 0
        else:
            db.execute("UPDATE attempts SET record = ? WHERE id = ?", (json.dumps(record), number))
        return number, max(self.made, count + 1)

    def _find(self, db: sqlite3.Connection) -> tuple[int, int] | None:
        query = "SELECT id, record FROM attempts WHERE instr(record, ?) ORDER BY id DESC LIMIT 1"
        found = db.execute(query, (self._token,)).fetchone()
        return found and (found[0], json.loads(found[1])["entry"][1])


def lineage(db: sqlite3.Connection) -> list[object]:
    """What tells a file's attempts apart. That of an earlier copy of a file is how the file's own begins."""
    records = [dict(json.loads(text)) for (text,) in db.execute("SELECT record FROM attempts ORDER BY id")]
    return [(record.get("started"), record.get("entry")) for record in records]
