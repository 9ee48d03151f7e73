"""The launcher's name for a job, and names for the trainings in one Slurm allocation, which share a job id.

The first keeps the job's name, and a file there says whose that is. So a restart finds its own name again.
"""

import hashlib
import itertools
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gradlens_otel.history.store.claim import Claim, claim_on
from gradlens_otel.history.store.place import folder_name
from gradlens_otel.paths import absolute

_LONGEST_WAIT = 2.0  # seconds, for a file system that hangs
_NO_JOB_ID = ("", "none", "default", "0")
# The first pod of a Kubeflow PyTorchJob or TrainJob, whose name begins with the job's.
_FIRST_POD = re.compile(r"([a-z0-9-]+?)-(?:master-0|worker-0|node-0-0)(?:\..*)?")
# Options that differ between the ranks of one training, or between its attempts.
_INCIDENTAL = re.compile(
    r"[-+]*[\w.-]*?(?<![a-z])(resume|restart|checkpoint|ckpt|local.rank|node.rank|port)(?![a-z])"
)


def job_name(environ: Mapping[str, str]) -> str | None:
    """Slurm's and Kubeflow's outlast a restart, so they go before torchrun's."""
    if job := environ.get("SLURM_JOB_ID"):
        return f"slurm-{job}"
    if "KUBERNETES_SERVICE_HOST" in environ:
        for name in ("PET_MASTER_ADDR", "MASTER_ADDR"):
            if pod := _FIRST_POD.fullmatch(environ.get(name, "")):
                return pod[1]
    job = environ.get("TORCHELASTIC_RUN_ID", "")
    return None if job.lower() in _NO_JOB_ID else job


def fresh_name(script: str) -> str:
    return f"{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def earlier_name(job: str, command: Sequence[str], folder: str) -> str | None:
    """The name that this command's training had before the job was queued again. Any word may be the script."""
    place = absolute(folder)
    with suppress(OSError):
        owner = _owner_file(place, job).read_text(errors="surrogateescape").split("\n")[0].split(" ", 2)
        for count, word in enumerate(command, 1):
            digest = _digest(script := Path(word).stem, command[count:])
            if owner[1:2] == [digest]:
                return job
            if (place / folder_name(own := f"{job}-{script}-{digest}")).is_dir():
                return own
    return None


def name_in_allocation(
    job: str, script: str, words: Sequence[str], rank: int, attempt: int, folder: str
) -> str:
    digest = _digest(script, words)
    own, found = f"{job}-{script}-{digest}", []

    def choose() -> None:
        with suppress(OSError):
            (place := absolute(folder)).mkdir(parents=True, exist_ok=True)
            owner = _owner(_owner_file(place, job), f"{attempt} {digest} {script}").split(" ", 2)
            # A job that is queued again may build its command anew, with another date or address in it.
            requeued = owner[0] != str(attempt) and owner[2:] == [script]
            first = owner[1:2] == [digest] or (requeued and claim_on(_claim_file(place, own, rank)) == "none")
            later = (f"{own}-{number}" for number in itertools.count(2))
            for name in itertools.chain([job] * first, [own], later):
                with suppress(BlockingIOError):  # another training has it, in this process or another
                    Claim(_claim_file(place, name, rank))  # held until the process ends
                    return found.append(name)

    (thread := threading.Thread(target=choose, name="gradlens-name", daemon=True)).start()
    thread.join(_LONGEST_WAIT)
    return found[0] if found else own


def _digest(script: str, words: Sequence[str]) -> str:
    return hashlib.sha256(repr((script, _essential(words))).encode()).hexdigest()[:6]


def _owner_file(place: Path, job: str) -> Path:
    return place / f".{folder_name(job)}.owner"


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


def _claim_file(place: Path, name: str, rank: int) -> Path:
    return place / f"{folder_name(name)}.{rank}.name"
