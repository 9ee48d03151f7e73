"""A stand-in for a model, which shares its weights' memory and nothing else that a call could change.

`deepcopy` would double the weights, fail on locks and process groups, and follow a trainer to its data set.
"""

import contextlib
import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn

from gradlens_otel.profiler._records import ProfileError
from gradlens_otel.tools._choice import is_compiled, unwrapped
from gradlens_otel.torch_access.model.layout import is_a

_SHARDED = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine", "DTensor")


class Replica:
    """`model` is the copy, without DDP's and the compiler's wrappers, and so under the user's names."""

    def __init__(self, original: nn.Module) -> None:
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Tensor] = {}
        self.was_compiled = is_compiled(original)
        _refuse_unfit(original)
        self.model: nn.Module = self._copy(original)

    def original(self, parameter: Tensor) -> Tensor:
        return self._originals[id(parameter)]

    def _copy(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, nn.Module):
            value = unwrapped(value)
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # ends a cycle through a function
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, torch.jit.ScriptModule):
            return self._scripted(value)
        if isinstance(value, nn.Module):
            module = self._copies[id(value)] = object.__new__(type(value))
            vars(module).update({name: self._copy(item) for name, item in vars(value).items()})
            vars(module).pop("_compiled_call_impl", None)
            if isinstance(module, nn.RNNBase):  # or it would move the shared weights into a new buffer
                weights = module._flat_weights
                module._flat_weight_refs = [None if one is None else weakref.ref(one) for one in weights]
            return module
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if type(value) in (dict, OrderedDict, defaultdict):
            table = copy.copy(value)
            table.update({key: self._copy(item) for key, item in value.items()})
            return table
        if type(value) in (list, tuple, set):
            return type(value)(map(self._copy, value))
        if type(value) is deque:
            return deque(map(self._copy, value), value.maxlen)
        return self._rebound(value)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            # Through `data`, which has a version of its own: a pending backward pass stays valid.
            stand_in: Tensor = nn.Parameter(tensor.data, tensor.requires_grad)
            with contextlib.suppress(TypeError):
                stand_in.__class__ = type(tensor)
            vars(stand_in).update(vars(tensor))
        else:
            stand_in = tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)
        self._originals[id(stand_in)] = tensor
        return stand_in

    def _scripted(self, module: nn.Module) -> nn.Module:
        with torch.no_grad():
            copied = copy.deepcopy(module)
        for new, old in zip(copied.parameters(), module.parameters(), strict=True):
            self._originals[id(new.requires_grad_(old.requires_grad))] = old
            self._copies[id(new)] = new  # keeps the id in use
        return copied

    def _rebound(self, value: Any) -> Any:
        """A function that holds a module of the original must hold the copy's."""
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if type(value) is functools.partial:
            named = {name: self._part(one) for name, one in value.keywords.items()}
            return functools.partial(self._part(value.func), *map(self._part, value.args), **named)
        if not isinstance(value, types.FunctionType):
            return value
        if hasattr(value, "_torchdynamo_orig_callable"):
            self.was_compiled = True
            return self._copy(value._torchdynamo_orig_callable)
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                if (part := self._part(cell.cell_contents)) is not cell.cell_contents:
                    cell = types.CellType(part)
            cells.append(cell)
        if all(new is old for new, old in zip(cells, value.__closure__ or (), strict=True)):
            return value
        code, closure = value.__code__, tuple(cells)
        function = types.FunctionType(code, value.__globals__, None, value.__defaults__, closure)
        function.__kwdefaults__ = value.__kwdefaults__
        return functools.update_wrapper(function, value)

    def _part(self, value: Any) -> Any:
        bound = isinstance(value, nn.Module | nn.Parameter | types.MethodType | types.FunctionType)
        return self._copy(value) if bound else value


def _refuse_unfit(model: nn.Module) -> None:
    for name, part in (*model.named_modules(), *model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(part):
            raise ProfileError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")
        if is_a(part, *_SHARDED):
            raise ProfileError(
                f"{name or 'The model'} is sharded, so one rank cannot run it alone. "
                "Profile the model before sharding it, or build another on the meta device."
            )
