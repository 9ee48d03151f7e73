"""Which checkpoint an incident sends its reader back to. The live run and the store's reader both ask here."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gradlens_otel.catalog import OF_THE_PROCESS
from gradlens_otel.records import Checkpoint, Incident

_ADVICE = re.compile(
    r" (?:Last healthy checkpoint: |No healthy checkpoint is left|No checkpoint from before)"
)


def usable(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Where no path was ever found, the files may be on another host, and the run's word is taken."""
    visible = any(one.stamp for one in checkpoints)
    return [
        one for one in checkpoints if one.healthy and not one.lost and (one.file != "missing" or not visible)
    ]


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


def advised(incident: Incident, checkpoints: Sequence[Checkpoint]) -> Incident:
    """The incident, with the checkpoint to go back to. A run that tells of no checkpoints gets no advice."""
    if not checkpoints:
        return incident
    last = incident.detected_step if incident.kind in OF_THE_PROCESS else incident.step - 1
    safe = next((one for one in reversed(usable(checkpoints)) if one.step <= last), None)
    if incident.kind == "slowdown":
        advice = ""
    elif safe is not None:
        advice = _go_back(safe, incident.detected_step, checkpoints)
    elif gone := [one for one in checkpoints if one.healthy and one.step <= last]:
        how = f"has been {gone[-1].file}" if gone[-1].lost else "is missing"
        advice = f" No healthy checkpoint is left: the last one {how}."
    else:
        advice = " No checkpoint from before then is known to be healthy."
    return replace(
        incident,
        message=_ADVICE.split(incident.message)[0] + advice,
        checkpoint_step=None if safe is None else safe.step,
        checkpoint_path=None if safe is None else safe.path,
    )


def _go_back(safe: Checkpoint, step: int, checkpoints: Sequence[Checkpoint]) -> str:
    at_risk = max(0, step - safe.step)
    steps = "1 step is" if at_risk == 1 else f"{at_risk:,} steps are"
    advice = (
        f" Last healthy checkpoint: step {safe.step:,} ({safe.path}), so {steps} at risk at step {step:,}."
    )
    if safe.file == "missing":
        return f"{advice} That checkpoint is unchecked: its path does not exist on this host."
    if any(one.path == safe.path and one is not safe for one in checkpoints):
        return f"{advice} The run saves to that path each time, so copy it now."
    return advice
