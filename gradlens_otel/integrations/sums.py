"""Sums of numbers and tensors that wait for no device."""

from typing import Any

import torch
from torch import Tensor


def one_value(loss: object) -> Tensor | None:
    """A copy that can be added up, if it is a tensor of one element."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        return None
    return loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32), copy=True)


def added(total: Any, value: Any) -> Any:
    """Either may be None."""
    if total is None or value is None:
        return value if total is None else total
    if isinstance(total, Tensor) and isinstance(value, Tensor) and total.device != value.device:
        return total.to(value.device) + value if total.is_cpu else total + value.to(total.device)
    return total + value
