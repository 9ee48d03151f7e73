"""A tensor's values, kept to be put back; and the buffers as they were after the last update."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout, local


def has_values(tensor: Tensor) -> bool:
    """Not those that no training changes and that may not bear a copy, such as quantised weights."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    piece = local(tensor)
    return tensor.requires_grad or (type(piece) in (Tensor, nn.Parameter) and piece.layout is torch.strided)


def buffers_of(layout: Layout) -> Iterator[tuple[nn.Module, str]]:
    for _, module in layout.modules.values():
        for name, buffer in module._buffers.items():
            if buffer is not None and has_values(buffer):
                yield module, name


class Kept:
    def __init__(self, tensor: Tensor, device: str | torch.device = "cpu") -> None:
        self.tensor, self.values = tensor, local(tensor).detach().to(device, copy=True)

    def fits(self) -> bool:
        return bool(local(self.tensor).shape == self.values.shape)

    def is_current(self) -> bool:
        return torch.equal(local(self.tensor).detach().to(self.values.device), self.values)

    def restore(self) -> Tensor:
        local(self.tensor).data.copy_(self.values)  # past autograd, since a graph may still hold it
        return self.tensor


class KeptBuffer(Kept):
    """A buffer that was built anew is a cache, unless it is a part of the state dict and has kept its shape.

    A cache is left as it is, since its module may remember what it has built.
    """

    def __init__(self, module: nn.Module, name: str, device: str | torch.device) -> None:
        self._table, self._name = module._buffers, name
        self._is_state = name not in getattr(module, "_non_persistent_buffers_set", ())
        super().__init__(getattr(module, name), device)

    def now(self) -> Tensor | None:
        """None if it is to be left."""
        now = dict(self._table.items()).get(self._name)  # a scripted module's table has no `get`
        if now is None or not (now is self.tensor or (self._is_state and type(now) is Tensor)):
            return None
        return now if (local(now).shape, now.dtype) == (self.values.shape, self.values.dtype) else None

    def is_current(self) -> bool:
        return self.now() is self.tensor and super().is_current()

    def put_back(self, when: Tensor | None = None) -> None:
        """`when` is a truth that only the device knows."""
        if (now := self.now()) is None:
            return
        piece = local(now).data
        if when is not None:
            torch.where(when.to(piece.device), self.values.to(piece.device), piece, out=piece)
        elif now is self.tensor:
            self.restore()
        else:
            self._table[self._name] = self.values.to(piece.device, copy=True)


class Buffers:
    """Those that a forward pass changes. They stay on their device, and nothing here waits for it."""

    def __init__(self) -> None:
        self._kept: list[KeptBuffer] = []
        self._versions: dict[int, int] = {}

    @no_grad_no_modes
    def keep(self, layout: Layout) -> None:
        before, self._versions, self._kept = self._versions, {}, []
        for module, name in buffers_of(layout):
            buffer = getattr(module, name)
            # A norm layer's kernel changes its statistics without a trace.
            changes = name.startswith("running_") or before.get(id(buffer)) != buffer._version
            self._versions[id(buffer)] = -1 if changes and before else buffer._version
            if changes and 0 not in buffer.stride():  # an expanded one cannot be written to
                self._kept.append(KeptBuffer(module, name, buffer.device))

    @no_grad_no_modes
    def restore(self, when: Tensor | None = None) -> None:
        known = when is not None and copiers.on_host(when)
        for one in () if known and not when else self._kept:
            one.put_back(None if known else when)

    @no_grad_no_modes
    def mend(self, when: Tensor | None = None) -> None:
        """After a forward pass whose update a scaler or the loop left out: restore, if one is no longer finite."""
        pairs = [(one.values, local(now)) for one in self._kept if (now := one.now()) is not None]
        if floats := [
            one for pair in pairs if pair[0].is_floating_point() and pair[0].numel() for one in pair
        ]:
            sizes = [one.to(floats[0].device) for one in torch._foreach_norm(floats, math.inf)]
            was, now = torch.stack(sizes).isfinite().view(-1, 2).unbind(1)
            spoiled = (was & ~now).any()
            self.restore(spoiled if when is None else spoiled & when.to(spoiled.device))
