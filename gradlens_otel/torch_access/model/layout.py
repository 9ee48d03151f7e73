"""The watched model's modules and parameters, under the names that the user wrote."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradlens_otel.bounds import NAME_CHARACTERS, abbreviated
from gradlens_otel.records import Floats
from gradlens_otel.torch_access.model.flat import FlatParameters

ROOT = "(root)"
_WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# These say `module`.
_WRAPPER_CLASSES = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module")


@dataclass(frozen=True, eq=False)
class LayerNames:
    """Which parameter belongs to which layer. It holds no tensors, so the worker may keep it."""

    parameters: tuple[str, ...]
    layers: tuple[str, ...]  # the modules that own parameters, in model order
    owners: NDArray[np.intp]  # for each parameter, its place in `layers`
    measured: tuple[str, ...]  # `layers`, and the other modules that get figures, in model order

    def by_layer(self, values: Floats) -> Floats:
        """Sum a value for each parameter into one for each layer, along the last axis."""
        order, starts = self._by_owner
        return np.add.reduceat(values[..., order], starts, axis=-1) if len(starts) else values

    @cached_property
    def _by_owner(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        order = np.argsort(self.owners, kind="stable")
        return order, np.flatnonzero(np.diff(self.owners[order], prepend=-1))


def is_a(module: object, *class_names: str) -> bool:
    """`isinstance` by name, for classes that are optional or slow to import."""
    return any(kind.__name__ in class_names for kind in type(module).__mro__)


def local(tensor: Any) -> Any:
    """A DTensor's shard, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, of which it is the result, or by `module.compile()`."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def is_whole(parameter: Tensor) -> bool:
    """False for a piece that looks like any other parameter: Megatron's, or one of FSDP1's originals."""
    marks = vars(parameter)
    return not any(map(marks.get, ("tensor_model_parallel", "_fsdp_flattened", "_is_flat_param")))


def roots_of(model: object) -> dict[str, nn.Module]:
    """The argument of `watch`, as modules by prefix."""
    if isinstance(model, nn.Module):
        return {"": model}
    if not isinstance(model, Mapping) or not model:
        raise TypeError(f"watch() needs a torch.nn.Module or a dict of them, not {_describe(model)}.")
    for key, module in model.items():
        if not isinstance(key, str) or not isinstance(module, nn.Module):
            wrong = f"{key!r} has {_describe(module)}"
            raise TypeError(f"watch() needs names with torch.nn.Modules, but {wrong}.")
    return dict(model)


def _describe(value: object) -> str:
    hint = " (pass the module, not a function that calls it)" if callable(value) else ""
    return "an empty dict" if isinstance(value, dict) and not value else f"a {type(value).__name__}{hint}"


class Modules:
    """Each module with its path, by id. They are held weakly, so that the end of the outermost can be noticed."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}

    def __contains__(self, key: int) -> bool:
        return self.get(key) is not None

    def path_of(self, module: nn.Module) -> str:
        return self._known[id(module)][0]

    def add(self, path: str, module: nn.Module) -> None:
        self._known[id(module)] = (path, weakref.ref(module))

    def get(self, key: int) -> tuple[str, nn.Module] | None:
        if (known := self._known.get(key)) is None or (module := known[1]()) is None:
            return None
        return known[0], module

    def values(self) -> list[tuple[str, nn.Module]]:
        return [(path, one) for path, reference in self._known.values() if (one := reference()) is not None]


class Layout:
    """One scan of the model. A tied parameter or shared module appears once, under its first name."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.roots: Mapping[str, nn.Module] = weakref.WeakValueDictionary(roots)
        self.modules, self._root_count = Modules(), len(roots)
        self.parameters: list[Tensor] = []
        self.positions: dict[int, int] = {}  # by id of the parameter
        parameter_names, owners = [], []
        layers: dict[str, int] = {}
        measured: dict[str, None] = {}
        found = [pair for prefix, root in roots.items() for pair in self._walk(root, _join("", prefix))]
        shards, self.flat = self.shards(), FlatParameters(roots.values())
        for path, module in found:
            layer = f".{path}.".partition(".parametrizations.")[0].strip(".") or ROOT
            for name, registered in self.flat.parameters_of(module):
                parameter = shards.get(id(registered), registered)
                measured[layer] = None
                if id(parameter) not in self.positions:
                    self.positions[id(parameter)] = len(self.parameters)
                    self.parameters.append(parameter)
                    parameter_names.append(_join(path, name))
                    owners.append(layers.setdefault(layer, len(layers)))
            if isinstance(module, nn.Tanh | nn.Sigmoid) or (path and is_compiled(module)):
                measured[layer] = None
        owned = np.array(owners, np.intp)
        self.names = LayerNames(tuple(parameter_names), tuple(layers), owned, tuple(measured))
        self._melted: dict[int, list[int]] = {}  # the positions of what FSDP1 trains in their place
        for unit in self.flat.units:
            places = [self.positions.get(id(one)) for one in unit.stand_ins]
            self._melted[id(unit.flat)] = [place for place in places if place is not None]
            for original, place in zip(unit.flat._params or (), places, strict=False):
                self._melted[id(original)] = [] if place is None else [place]
        # The tensors that backward reaches.
        self.leaves: list[Tensor] = self.parameters
        if self.flat.units:
            unmelted = [one for one in self.parameters if not one.is_meta]
            self.leaves = [unit.flat for unit in self.flat.units] + unmelted
        # FSDP1 empties and fills its modules' tables of parameters in every step.
        changing = {id(module._parameters) for _, module in self.modules.values() if self.flat.units}
        tables = (table for _, module in self.modules.values() for table in _tables(module))
        self._tables = [table for table in tables if id(table) not in changing]
        self._views = [table.values() for table in self._tables]
        self._keys = list(chain.from_iterable(self._tables))
        self._reads = self._fired = 0
        self._through_copies = False
        self._compiled = self._count_compiled()
        self._members = [shards.get(id(member), member) for member in chain.from_iterable(self._views)]

    def release(self) -> None:
        self.roots, self.modules, self.parameters, self._views, self._members = {}, Modules(), [], [], []
        self._tables, self._keys, self.leaves, self.flat = [], [], [], FlatParameters(())

    def members(self, tensor: Tensor) -> list[int]:
        """The positions of the parameters that a leaf, or an optimizer's tensor, consists of."""
        position = self.positions.get(id(tensor))
        return self._melted.get(id(tensor), []) if position is None else [position]

    def note_copies(self) -> None:
        """It has turned out that the optimizers hold copies, which cannot be traced to the parameters."""
        self._through_copies = True

    def originals(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """An optimizer's tensors, with the model's parameters in the place of those that stand for them."""
        if self._through_copies:
            return self.parameters
        meant = ([self.parameters[i] for i in self.members(tensor)] or [tensor] for tensor in tensors)
        return list(chain.from_iterable(meant))

    def is_current(self) -> bool:
        """False once a module or parameter has come, gone, or been replaced or renamed."""
        members = list(chain.from_iterable(self._views))
        if list(chain.from_iterable(self._tables)) != self._keys or not self.flat.is_current():
            return False
        if self._compiled != self._count_compiled() or len(self.roots) != self._root_count:
            return False
        if all(map(is_, members, self._members)):
            return True
        shards = self.shards()
        return all(map(is_, (shards.get(id(member), member) for member in members), self._members))

    def is_hookable(self) -> bool:
        """False inside `functional_call`, which puts other tensors in the parameters' places."""
        return all(isinstance(parameter, nn.Parameter) for parameter in self.parameters)

    def seems_current(self, fired: int) -> bool:
        """The same, but cheap enough for every step. A parameter that was replaced no longer fires its hook."""
        self._reads += 1
        same, self._fired = fired == self._fired and fired > 0, fired
        if same and self._reads % 64 and list(chain.from_iterable(self._tables)) == self._keys:
            return True
        return self.is_current()

    def _count_compiled(self) -> int:
        modules = self.modules.values()
        return len([one for _, one in modules if "_orig_mod" in one._modules or one._compiled_call_impl])

    def shards(self) -> dict[int, Tensor]:
        """FSDP2 registers whole stand-ins from a forward until its backward. Their shards, by their ids."""
        shards = {}
        for _, module in self.modules.values():
            if hasattr(type(module), "_get_fsdp_state"):
                state = type(module)._get_fsdp_state(module)  # type: ignore[attr-defined]
                groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
                for one in chain.from_iterable(group.fsdp_params for group in groups if group):
                    shards[id(getattr(one, "_unsharded_param", one))] = one.sharded_param
        return shards

    def _walk(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        if id(module) in self.modules:
            return
        self.modules.add(path or ROOT, module)
        yield path, module
        for name, child in module.named_children():
            wraps = name in _WRAPPER_ATTRIBUTES or (name == "module" and is_a(module, *_WRAPPER_CLASSES))
            if name.isdigit() and type(child).__module__.startswith("megatron."):
                # Each stage of its pipeline counts its blocks from 0.
                name = str(number - 1) if (number := getattr(child, "layer_number", None)) else name
            yield from self._walk(child, path if wraps else _join(path, name))


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    """The tables in which a change would show. A scripted module's are not dicts, and cannot change."""
    return [table for table in (module._parameters, module._modules) if isinstance(table, dict) and table]


def _join(path: str, name: str) -> str:
    return abbreviated(f"{path}.{name}" if path else name, NAME_CHARACTERS)
