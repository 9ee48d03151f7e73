"""The file's tables, and how one is opened."""

import json
import sqlite3
import sys
from pathlib import Path

VERSION = 2
APPLICATION_ID = 0x474C4E53  # "GLNS"

STEPS = "steps"  # the series of whole-model figures; each other series is one figure of many layers
METRIC = "metric."  # before the name of a metric that was passed to log()

TABLES = """
CREATE TABLE attempts (id INTEGER PRIMARY KEY, modules INTEGER NOT NULL, record TEXT NOT NULL);
CREATE TABLE texts (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, content TEXT NOT NULL);
CREATE TABLE blocks (
    id INTEGER PRIMARY KEY, attempt INTEGER NOT NULL, series TEXT NOT NULL, columns INTEGER NOT NULL,
    first_step REAL NOT NULL, last_step REAL NOT NULL, rows INTEGER NOT NULL, level INTEGER NOT NULL,
    outline BLOB, data BLOB NOT NULL
);
CREATE INDEX blocks_by_series ON blocks (series, attempt, level, first_step, last_step, rows);
CREATE TABLE recordings (
    attempt INTEGER NOT NULL, incident INTEGER NOT NULL, series TEXT NOT NULL, columns INTEGER NOT NULL,
    data BLOB NOT NULL, PRIMARY KEY (attempt, incident, series)
);
CREATE TABLE incidents (
    attempt INTEGER NOT NULL, number INTEGER NOT NULL, record TEXT NOT NULL, facts TEXT NOT NULL,
    PRIMARY KEY (attempt, number)
) WITHOUT ROWID;
CREATE TABLE checkpoints (
    attempt INTEGER NOT NULL, time REAL NOT NULL, record TEXT NOT NULL, PRIMARY KEY (attempt, time)
) WITHOUT ROWID;
CREATE TABLE marks (
    attempt INTEGER NOT NULL, number INTEGER NOT NULL, step REAL NOT NULL, tags TEXT NOT NULL,
    PRIMARY KEY (attempt, number)
) WITHOUT ROWID;
CREATE TABLE baselines (attempt INTEGER PRIMARY KEY, content TEXT NOT NULL);
"""

# Format 2 only adds to format 1, so a file of that is brought up to date without rewriting a block.
UPGRADE = f"""
CREATE INDEX IF NOT EXISTS blocks_by_columns ON blocks (columns, series, attempt);
PRAGMA user_version = {VERSION};
"""

# A block's level. Above SEALED, it counts how often the block was thinned.
LOOSE, SEALED = -1, 0

# What a record or a block raises that is not what was stored.
BAD_CONTENT = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


class StoreError(ValueError):
    """A stored run cannot be read. The message names the file and the cause."""


class NewerFormat(StoreError):
    pass


def connect(path: Path, mode: str, timeout: float) -> sqlite3.Connection:
    """The journal is SQLite's plain one, since the write-ahead log does not work across hosts."""
    address = f"{path.absolute().as_uri()}?mode={mode}"
    db = sqlite3.connect(address, timeout=timeout, isolation_level=None, uri=True)
    try:
        db.execute("PRAGMA trusted_schema = OFF")
    except BaseException:
        db.close()
        raise
    return db


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


def is_blank(db: sqlite3.Connection) -> bool:
    return not db.execute("SELECT 1 FROM sqlite_master").fetchone()


def check(db: sqlite3.Connection, path: Path) -> None:
    if is_blank(db):
        raise StoreError(f"{path} is empty: nothing has been stored in it.")
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise StoreError(f"{path} is a database, but not a run that gradlens-otel stored.")
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        newer = f"newer than this release reads ({VERSION})"
        raise NewerFormat(f"{path} has format {version}, which is {newer}. Upgrade gradlens-otel.")
    if db.execute("SELECT 1 FROM sqlite_master WHERE type NOT IN ('table', 'index')").fetchone():
        raise StoreError(f"{path} holds views or triggers, which no stored run does.")


def is_damage(error: Exception) -> bool:
    """As against trouble with the disk, a lock, memory or descriptors, which may pass."""
    broken = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in broken
    return isinstance(error, BAD_CONTENT)


class Columns(dict[int, tuple[str, ...]]):
    """The lists of column names, read as they are needed."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def __missing__(self, key: int) -> tuple[str, ...]:
        (content,) = self._db.execute("SELECT content FROM texts WHERE id = ?", (key,)).fetchone()
        names = self[key] = tuple(sys.intern(str(name)) for name in json.loads(content))
        return names
