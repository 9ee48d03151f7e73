"""Copies of the weights, the buffers and the optimizers' state, in host memory. Each rank keeps its own shards."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout, local


def buffers_of(layout: Layout) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for _, module in layout.modules.values():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                yield module._buffers, name, buffer


def bytes_needed(layout: Layout, optimizers: Sequence[Optimizer]) -> int:
    """For one snapshot. Until an optimizer has stepped, it is taken to be Adam."""
    tensors = [*layout.parameters, *(buffer for _, _, buffer in buffers_of(layout))]
    for optimizer in optimizers:
        tensors += [one for state in optimizer.state.values() for one in state.values()]
    if not optimizers:
        tensors += 2 * [one for one in layout.parameters if one.requires_grad]
    sized = (local(one) for one in tensors if isinstance(one, Tensor) and not torch.nn.parameter.is_lazy(one))
    return sum(one.numel() * one.element_size() for one in sized)


class Kept:
    """A tensor's values, and the place that they go back to. A buffer may have been replaced by assignment."""

    def __init__(self, tensor: Tensor, device: str | torch.device = "cpu") -> None:
        self.tensor, self.values = tensor, local(tensor).detach().to(device, copy=True)

    def restore(self) -> Tensor:
        local(self.tensor).data.copy_(self.values)  # past autograd, since a graph may still hold it
        return self.tensor


class Buffers:
    """Those that a forward pass changes, as they were after the last step. They stay on their device."""

    def __init__(self) -> None:
        self._kept: list[tuple[dict[str, Any], str, Kept]] = []
        self._versions: dict[int, int] = {}

    @no_grad_no_modes
    def keep(self, layout: Layout) -> None:
        before, self._versions, self._kept = self._versions, {}, []
        for table, name, buffer in buffers_of(layout):
            if not buffer.is_inference() and not torch.nn.parameter.is_lazy(buffer):
                # A norm layer's kernel changes its statistics without a trace.
                changes = name.startswith("running_") or before.get(id(buffer)) != buffer._version
                self._versions[id(buffer)] = -1 if changes and before else buffer._version
                if changes:
                    self._kept.append((table, name, Kept(buffer, buffer.device)))

    @no_grad_no_modes
    def restore(self) -> None:
        for table, name, kept in self._kept:
            table[name] = kept.restore()


def _kept(state: dict[str, Any]) -> dict[str, Any]:
    return {name: Kept(one) if isinstance(one, Tensor) else copy.deepcopy(one) for name, one in state.items()}


class TrainingSnapshot:
    """The learning rates are left out, so that the schedule goes on."""

    @no_grad_no_modes
    def __init__(self, step: int, layout: Layout, optimizers: Sequence[Optimizer]) -> None:
        self.step = step
        self._weights = [Kept(one) for one in layout.parameters if one.requires_grad]
        self._buffers = [(table, name, Kept(buffer)) for table, name, buffer in buffers_of(layout)]
        self._states = {
            optimizer: {parameter: _kept(state) for parameter, state in optimizer.state.items()}
            for optimizer in optimizers
        }

    @no_grad_no_modes
    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        for kept in self._weights:
            kept.restore()
        for table, name, kept in self._buffers:
            table[name] = kept.restore()
        for optimizer in optimizers:
            optimizer.state.clear()
            for parameter, state in self._states.get(optimizer, {}).items():
                optimizer.state[parameter] = {
                    name: one.restore() if isinstance(one, Kept) else copy.deepcopy(one)
                    for name, one in state.items()
                }
