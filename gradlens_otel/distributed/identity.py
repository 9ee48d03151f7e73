"""Which process of which run this is, from torch.distributed and from what launchers set."""

import hashlib
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist

from gradlens_otel.bounds import NAME_CHARACTERS
from gradlens_otel.distributed.allocation import fresh_name, job_name, name_in_allocation
from gradlens_otel.distributed.store import connect
from gradlens_otel.guard import logger
from gradlens_otel.notes import Plan
from gradlens_otel.records import Identity

# From the innermost launcher outwards: torchrun, Kubeflow and Ray; Open MPI; MPICH and Intel MPI; Slurm.
# sbatch sets a rank and a local rank too, which all of mpirun's ranks inherit. Only srun sets the size.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RESTARTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def identify(run: str | None, environ: Mapping[str, str] = os.environ, folder: str | None = None) -> Identity:
    """In `folder`, the trainings of one Slurm job find out which of them bears its name."""
    rank, world_size = _first(environ, _RANK, 0), _first(environ, _WORLD_SIZE, 1)
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    attempt, name = sum(_first(environ, (name,), 0) for name in _RESTARTS), run or job_name(environ)
    if (plan := Plan.given(environ)) is not None:
        attempt += plan.restarts
    if name and not run and folder is not None and environ.get("SLURM_JOB_ID"):
        name = name_in_allocation(name, _script(), sys.argv[1:], rank, attempt, folder)
        name = _agreed(_short(name), world_size) or name
    if not (name := name or _ray_name()):
        own = _short(fresh_name(_script()))
        if not (name := _agreed(own, world_size)):
            logger.warning("gradlens-otel: the ranks have no way to agree on a name for the run. Pass run=.")
            name = own.rpartition("-")[0]  # which those that start in one second share
    return Identity(
        run=_short(name),
        host=_short(environ.get("NODE_NAME") or socket.gethostname()),
        rank=rank,
        local_rank=_first(environ, _LOCAL_RANK, 0),
        world_size=max(world_size, rank + 1),
        attempt=attempt,
    )


def _ray_name() -> str | None:
    train = sys.modules.get("ray.train")
    if train is None or "RANK" not in os.environ:
        return None
    try:
        return train.get_context().get_experiment_name() or None
    except RuntimeError:  # not in a worker of Ray Train
        return None


def _agreed(name: str, world_size: int) -> str | None:
    """The first rank to get here names the run. torchrun's store outlasts a restart, and so does the name."""
    if world_size == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return name
    try:
        if (store := connect()) is not None:
            return str(store.compare_set("gradlens/run", "", name).decode())
    except (RuntimeError, ValueError, KeyError):
        pass
    return name if world_size == 1 else None


def _script() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name and name[0] != "-" else "python"


def _short(name: str) -> str:
    """A name is on every series, and one that the user did not choose cannot be refused."""
    if len(name) <= NAME_CHARACTERS:
        return name
    return f"{name[:100]}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:16]}"


def _first(environ: Mapping[str, str], names: tuple[str, ...], default: int) -> int:
    texts = (environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 10), default)
