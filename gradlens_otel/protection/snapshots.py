"""Copies of the weights, the buffers and the optimizers' state, in host memory. Each rank keeps its own shards."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.config import SettingError
from gradlens_otel.protection.kept import Kept, KeptBuffer, buffers_of, has_values
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout, local
from gradlens_otel.torch_access.model.optimizers import parameters_of

_DEPTH = 3  # of the lists and dicts in which an optimizer's attributes are searched


class Contents:
    """All that training changes: the model, if one is given, and whatever the optimizers hold.

    That may be more than the model: master weights, slow weights, a loss's own parameters, an inner optimizer.
    """

    def __init__(self, layout: Layout | None, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers: list[Optimizer] = []
        self.buffers = [] if layout is None else list(buffers_of(layout))
        self._found = {} if layout is None else {id(one): one for one in layout.parameters}
        self._search(list(optimizers), _DEPTH)
        self.weights = list(filter(has_values, self._found.values()))

    def bytes_needed(self, copies: int, still: Sequence[Tensor]) -> int:
        """The copies share the weights that are `still`. Until an optimizer has stepped, it is taken to be Adam."""
        changing = [*self.weights, *(module._buffers[name] for module, name in self.buffers)]
        for optimizer in self.optimizers:
            states = (one for one in optimizer.state.values() if isinstance(one, dict))
            changing += [one for state in states for one in state.values()]
        if not self.optimizers:
            changing += 2 * [one for one in self.weights if one.requires_grad]
        return copies * _size(changing) - (copies - 1) * _size(still)

    def check_room(self, cap: float, still: Sequence[Tensor] | None = None) -> None:
        """For the two snapshots of rollback."""
        still = [one for one in self.weights if not one.requires_grad] if still is None else still
        if (needed := self.bytes_needed(2, still)) > cap:
            raise SettingError(
                f'protect="rollback" needs {needed / 1e6:,.0f} MB of host memory for two snapshots, and may use '
                f'{cap / 1e6:,.0f} MB. Raise protect_megabytes if there is room, or use protect="skip".'
            )

    def _search(self, value: object, depth: int) -> None:
        if isinstance(value, Tensor) and value.ndim:  # a lone number may be a rate
            self._found[id(value)] = value
        elif isinstance(value, Optimizer) and value not in self.optimizers:
            self.optimizers.append(value)
            self._found |= {id(one): one for one in parameters_of(value)}
            for name, one in vars(value).items():
                if name not in ("state", "param_groups", "defaults"):
                    self._search(one, _DEPTH)
        elif depth and isinstance(value, dict | list | tuple):
            for one in value.values() if isinstance(value, dict) else value:
                self._search(one, depth - 1)


class TrainingSnapshot:
    """The optimizers' groups are left out, so that the schedule goes on."""

    @no_grad_no_modes
    def __init__(self, contents: Contents, shared: Iterable[Kept] = ()) -> None:
        """`shared` are copies in another snapshot that are still true."""
        known = {id(one.tensor): one for one in shared}
        self._weights = {id(one): known.get(id(one)) or Kept(one) for one in contents.weights}
        self._buffers = [KeptBuffer(module, name, "cpu") for module, name in contents.buffers]
        self._states = {optimizer: _kept(dict(optimizer.state)) for optimizer in contents.optimizers}

    @no_grad_no_modes
    def still(self) -> list[Kept]:
        """Frozen weights are compared, since an average is frozen too, and a write to `.data` leaves no trace."""
        return [one for one in self._weights.values() if not one.tensor.requires_grad and one.is_current()]

    def covers(self, contents: Contents) -> bool:
        return all(id(one) in self._weights and self._weights[id(one)].fits() for one in contents.weights)

    @no_grad_no_modes
    def restore(self) -> None:
        for kept in self._weights.values():
            kept.restore()
        for buffer in self._buffers:
            if not buffer.is_current():
                buffer.put_back()
        for optimizer, state in self._states.items():
            optimizer.state.clear()
            optimizer.state.update(_restored(state))


def _size(values: Iterable[object]) -> int:
    sized = (local(one) for one in values if isinstance(one, torch.Tensor))
    return sum(one.numel() * one.element_size() for one in sized)


def _kept(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Kept(value)
    if type(value) is dict:
        return {key: _kept(one) for key, one in value.items()}
    return list(map(_kept, value)) if type(value) is list else copy.deepcopy(value)


def _restored(value: Any) -> Any:
    if isinstance(value, Kept):
        return value.restore()
    if type(value) is dict:
        return {key: _restored(one) for key, one in value.items()}
    return list(map(_restored, value)) if type(value) is list else copy.deepcopy(value)
