"""Names for the trainings in one Slurm allocation, which all have the same job id.

The first keeps the job's name, and a file there says whose that is. So a restart finds its own name again.
"""

import hashlib
import itertools
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradlens_otel.history.store.claim import Claim
from gradlens_otel.history.store.place import folder_name
from gradlens_otel.paths import absolute

_LONGEST_WAIT = 2.0  # seconds, for a file system that hangs
# Options that differ between the ranks of one training, or between its attempts.
_INCIDENTAL = re.compile(
    r"[-+]*[\w.-]*?(?<![a-z])(resume|restart|checkpoint|ckpt|local.rank|node.rank|port)(?![a-z])"
)


def name_in_allocation(
    job: str, script: str, words: Sequence[str], rank: int, attempt: int, folder: str
) -> str:
    digest = hashlib.sha256(repr((script, _essential(words))).encode()).hexdigest()[:6]
    own, found = f"{job}-{script}-{digest}", []

    def choose() -> None:
        with suppress(OSError):
            (place := absolute(folder)).mkdir(parents=True, exist_ok=True)
            owner = _owner(place / f".{folder_name(job)}.owner", f"{attempt} {digest} {script}").split(" ", 2)
            # A job that is queued again may build its command anew, with another date or address in it.
            requeued = owner[0] != str(attempt) and owner[2:] == [script]
            first = owner[1:2] == [digest] or (
                requeued and not _claim_file(place, own, rank, made=True).exists()
            )
            later = (f"{own}-{number}" for number in itertools.count(2))
            for name in itertools.chain([job] * first, [own], later):
                with suppress(
                    BlockingIOError
                ):  # it is a twin's, or that of an earlier training in this process
                    Claim(_claim_file(place, name, rank))  # held until the process ends
                    return found.append(name)

    (thread := threading.Thread(target=choose, name="gradlens-name", daemon=True)).start()
    thread.join(_LONGEST_WAIT)
    return found[0] if found else own


def _essential(words: Sequence[str]) -> list[str]:
    kept, has_value = [], False
    for word in words:
        incidental = (word.startswith("-") or "=" in word) and _INCIDENTAL.match(
            word.partition("=")[0].lower()
        )
        if not incidental and not (has_value and not word.startswith("-")):
            kept.append(word)
        has_value = bool(incidental) and "=" not in word
    return kept


def _owner(file: Path, mine: str) -> str:
    """Whoever wrote the first line."""
    with open(file, "a+", errors="surrogateescape") as text:
        if not text.tell():
            print(mine, file=text, flush=True)
        text.seek(0)
        return text.readline().removesuffix("\n")


def _claim_file(place: Path, name: str, rank: int, made: bool = False) -> Path:
    stem = f"{folder_name(name)}.{rank}"
    return place / (f".{stem}.lock" if made else f"{stem}.name")
