"""The step that a process goes on from, by the known checkpoint that it has loaded."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from gradlens_otel.checkpoints.advice import place_of
from gradlens_otel.distributed.store import connect
from gradlens_otel.records import Checkpoint, Identity

_LONGEST_WAIT = 10.0  # seconds, for the disk and for rank 0


def among(checkpoints: Sequence[Checkpoint], paths: Sequence[str]) -> list[Checkpoint]:
    """Those that one of the paths is, or is in."""
    read = [os.path.realpath(path) + os.sep for path in paths]
    places = ((one, os.path.realpath(place_of(one)) + os.sep) for one in checkpoints)
    return [one for one, place in places if any(path.startswith(place) for path in read)]


def resumed_step(known: Callable[[], Sequence[Checkpoint]], loaded: Sequence[str], identity: Identity) -> int:
    """0 if it is not known. All ranks must ask, and get rank 0's answer: their steps have to agree."""
    found = [0]

    def look() -> None:
        if identity.rank == 0 and loaded:
            there = [one for one in among(known(), loaded) if one.file in ("present", "unchecked")]
            # A script may also read its best weights, to compare with.
            found[0] = max(((one.holds != "weights", one.step) for one in there), default=(False, 0))[1]
        if identity.world_size > 1:
            step, found[0] = found[0], 0
            with suppress(RuntimeError, ValueError, KeyError):
                if (store := connect()) is not None:
                    key = f"gradlens/resumed/{identity.run!a}/{identity.attempt}"
                    if identity.rank == 0:
                        store.set(key, str(step))
                    elif loaded:  # so rank 0 has a step to tell, and is worth more than the usual wait
                        store.wait([key], timedelta(seconds=_LONGEST_WAIT))
                    found[0] = int(store.get(key))

    (thread := threading.Thread(target=look, name="gradlens-resume", daemon=True)).start()
    thread.join(_LONGEST_WAIT)
    return found[0]
