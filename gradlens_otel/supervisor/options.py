"""What the user asks of `run`, checked before the job starts."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from gradlens_otel.config import Settings, known

TROUBLES = {"crash": "crash", "stall": "stall", "blowup": "blow-up"}
_PLACES = re.compile(r"\{(checkpoint|folder)\}")
_NODES = re.compile(r"--(?:nnodes|num.nodes|num.machines)[= ](?:\d+:)?(\d+)")


@dataclass(frozen=True)
class Options:
    command: Sequence[str]
    settings: Settings
    restarts: int
    restart_on: list[str]  # empty without restarts
    resume_with: list[str]

    def command_from(self, checkpoint: str | None) -> list[str]:
        if checkpoint is None:
            return list(self.command)
        paths = {"checkpoint": checkpoint, "folder": os.path.dirname(checkpoint)}
        return [
            *self.command,
            *(_PLACES.sub(lambda found: paths[found[1]], word) for word in self.resume_with),
        ]


def checked(
    command: Sequence[str], settings: Settings, restarts: int, restart_on: str | None, resume_with: str | None
) -> Options:
    """Raises `ValueError`."""
    troubles = list(TROUBLES) if restart_on is None else restart_on.lower().replace(",", " ").split()
    for trouble in troubles or [""]:
        known(trouble, TROUBLES, "--restart-on does not take")
    if restart_on is not None and not restarts:
        raise ValueError("--restart-on does nothing without --restarts N.")
    try:
        words = shlex.split(resume_with or "")
    except ValueError as error:
        raise ValueError(f"--resume-with cannot be split into words: {str(error).lower()}.") from None
    # Settings such as --init_from=resume are whole without a path.
    whole = words and all("=" in word.rstrip("=") and "{" not in word for word in words)
    if resume_with is not None and not (whole or _PLACES.search(resume_with)):
        raise ValueError(
            "--resume-with needs {checkpoint} where the path goes, as in '--resume {checkpoint}'."
        )
    if (restarts or words) and not (settings.enabled and settings.store):
        raise ValueError(
            "Resuming needs the run store, which knows the checkpoints, and that is switched off."
        )
    if restarts and _has_many_nodes(command):
        raise ValueError(
            "--restarts is for one node, since it cannot end the ranks on others. Leave the restarts to "
            "torchrun, Slurm or Kubernetes, and give each node --resume-with."
        )
    return Options(command, settings, restarts, troubles if restarts else [], words)


def _has_many_nodes(command: Sequence[str]) -> bool:
    """Or this parent is itself one rank of several."""
    sizes = [
        os.environ.get(name, "") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PET_NNODES")
    ]
    sizes += [os.environ.get("WORLD_SIZE", "")] * ("RANK" in os.environ)
    sizes += [os.environ.get("SLURM_JOB_NUM_NODES", "")] * (os.path.basename(command[0]) == "srun")
    return any(size.isdecimal() and int(size) > 1 for size in (*sizes, *_NODES.findall(" ".join(command))))
