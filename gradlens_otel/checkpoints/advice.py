"""Writes an incident's message, and the checkpoint that it sends its reader back to. Nothing reads it back."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from gradlens_otel.catalog import OF_THE_PROCESS
from gradlens_otel.records import Checkpoint, Facts, Incident

_USELESS = {
    "overwritten": "has been overwritten",
    "deleted": "has been deleted",
    "missing": "is missing",
    "incomplete": "is incomplete",
}


def usable(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Where no path was ever found, the files may be on another host, and the run's word is taken."""
    visible = any(one.stamp for one in checkpoints)
    return [
        one for one in checkpoints if one.healthy and not one.lost and (one.file != "missing" or not visible)
    ]


def to_resume(checkpoints: Sequence[Checkpoint], last: float = math.inf) -> Checkpoint | None:
    """In a run that saves its optimizer's state, a file of weights alone is an export, and no way to go on."""
    saves_state = any(one.holds == "state" for one in checkpoints)
    return _last_safe([one for one in checkpoints if not (saves_state and one.holds == "weights")], last)


def place_of(checkpoint: Checkpoint) -> str:
    """Its absolute path, if its file has been seen."""
    return str(json.loads(checkpoint.stamp)[0]) if checkpoint.stamp else checkpoint.path


def agreed(own: Sequence[Checkpoint], others: Sequence[Sequence[Checkpoint]]) -> list[Checkpoint]:
    """Not healthy is one that another rank doubts or has not finished, or has left out after a part in the last."""
    checkpoints = list(own)
    for theirs in others:
        sound = {one.step: one.healthy and one.file != "incomplete" for one in theirs}
        takes_part = False
        for place, one in enumerate(checkpoints):
            if one.holds == "weights" and one.step not in sound:
                continue
            if not sound.get(one.step, not takes_part):
                checkpoints[place] = replace(one, healthy=False)
            takes_part = one.step in sound
    return checkpoints


def shown(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """For users, to whom `healthy` means that they can go back to it."""
    good = set(map(id, usable(checkpoints)))
    return [replace(one, healthy=id(one) in good, stamp="") for one in checkpoints]


def is_outdated(incident: Incident, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether it names a checkpoint that is known to be of no use."""
    named = (incident.checkpoint_step, incident.checkpoint_path)
    return any((one.step, one.path) == named for one in checkpoints) and not any(
        (one.step, one.path) == named for one in usable(checkpoints)
    )


def written(incident: Incident, facts: Facts, checkpoints: Sequence[Checkpoint]) -> tuple[Incident, Facts]:
    """The incident with its message and checkpoint, and its facts with the `redacted` message, which has no path."""
    last = incident.detected_step if incident.kind in OF_THE_PROCESS else incident.step - 1
    last = facts.get("best_step", last)
    checkpoints = () if incident.severity == "info" else checkpoints
    safe = (_last_safe if "best_step" in facts else to_resume)(checkpoints, last)
    full = redacted = " ".join(filter(None, (facts["summary"], facts.get("sighting"))))
    if location := facts.get("location"):
        full = f"{full.removesuffix('.')}, at {location}."
    if safe is not None and "best_step" in facts:  # later ones are sound too, and only less good
        full += f" Best checkpoint: step {safe.step:,} ({safe.path})."
        redacted += f" Best checkpoint: step {safe.step:,}."
    elif incident.kind != "slowdown":
        full += way_back(checkpoints, last, incident.detected_step, paths=True)
        redacted += way_back(checkpoints, last, incident.detected_step, paths=False)
    step, path = (safe.step, safe.path) if safe else (None, None)
    incident = replace(incident, message=full, checkpoint_step=step, checkpoint_path=path)
    return incident, {**facts, "redacted": redacted}


def way_back(checkpoints: Sequence[Checkpoint], last: float, step: int | None, paths: bool) -> str:
    """Sentences on going back to `last` or before, from `step` or from a run's end. With no checkpoints, none."""
    if (safe := to_resume(checkpoints, last)) is None:
        if gone := [one for one in checkpoints if one.healthy and one.step <= last]:
            how = _USELESS.get(gone[-1].file, "holds only weights")
            return f" No healthy checkpoint is left: the last one {how}."
        return " No checkpoint from before then is known to be healthy." if checkpoints else ""
    name = f"step {safe.step:,}{f' ({safe.path})' if paths else ''}"
    missing = (
        " That checkpoint is missing: this host has no file at its path." if safe.file == "missing" else ""
    )
    if step is None:
        return f" Restart from the checkpoint of {name}.{missing}"
    steps = "1 step is" if step - safe.step == 1 else f"{max(0, step - safe.step):,} steps are"
    advice = f" Last healthy checkpoint: {name}, so {steps} at risk at step {step:,}.{missing}"
    if not missing and any(one.path == safe.path and one is not safe for one in checkpoints):
        return f"{advice} The run saves to that path each time, so copy it now."
    return advice


def _last_safe(checkpoints: Sequence[Checkpoint], last: float) -> Checkpoint | None:
    return next((one for one in reversed(usable(checkpoints)) if one.step <= last), None)
