"""Makes all ranks decide alike, by giving each the same numbers."""

import time

import torch
import torch.distributed as dist

from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.hooks.internals import has_peers, no_grad_no_modes

_LONGEST_WAIT = 600.0  # seconds, for the device


def wait_for_device(copier: HostCopier) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while copier.landed < copier.sent:
        copier.land()
        time.sleep(0)
        if time.monotonic() > deadline:
            raise TimeoutError("the device does not answer")


def count() -> int:
    return dist.get_world_size() if has_peers() else 1


@no_grad_no_modes
def mean_over_ranks(values: list[float], device: torch.device) -> list[float]:
    """A collective, which every rank must enter whatever has failed on it."""
    if count() == 1:
        return values
    if "gloo" in dist.get_backend_config():
        device = torch.device("cpu")
    summed = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(summed)
    return (summed / count()).tolist()
