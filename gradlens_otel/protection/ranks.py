"""Makes all ranks decide alike, by giving each the same numbers.

Every rank must enter each of these collectives, whatever has failed on it.
"""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.hooks.internals import has_peers, no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout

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


def mean(values: Sequence[float], layout: Layout) -> Sequence[float]:
    return values if count() == 1 else [one / count() for one in _reduced(values, layout, dist.ReduceOp.SUM)]


def most(values: Sequence[float], layout: Layout) -> Sequence[float]:
    return values if count() == 1 else _reduced(values, layout, dist.ReduceOp.MAX)


def mean_on_device(values: Tensor) -> Tensor:
    """The same collective as `mean`. Only gloo makes the host wait for it."""
    if count() == 1:
        return values
    summed = values.to(_place(values.device))
    dist.all_reduce(summed)
    return (summed / count()).to(values.device)


@no_grad_no_modes
def _reduced(values: Sequence[float], layout: Layout, how: dist.ReduceOp.RedOpType) -> list[float]:
    device = next((one.device for one in layout.parameters), torch.device("cpu"))
    shared = torch.tensor(values, dtype=torch.float64, device=_place(device))
    dist.all_reduce(shared, how)
    return shared.tolist()


def _place(device: torch.device) -> torch.device:
    return torch.device("cpu") if "gloo" in dist.get_backend_config() else device
