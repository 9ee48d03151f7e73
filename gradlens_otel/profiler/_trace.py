"""One forward and one backward pass, with every operation charged to the layer that caused it."""

import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from gradlens_otel.profiler import _formulas
from gradlens_otel.profiler._records import ROOT, ProfileError, Shape
from gradlens_otel.profiler._running import Example, backward, following
from gradlens_otel.profiler._values import Values
from gradlens_otel.tensors import bytes_of, tensors_in
from gradlens_otel.torch_access.hooks.internals import (
    TorchDispatchMode,
    current_node,
    next_node_number,
    without_fast_path,
)


@dataclass
class Tally:
    """What happened directly in one layer, and not in those that it called."""

    calls: int = 0
    inputs: tuple[Shape, ...] = ()
    outputs: tuple[Shape, ...] = ()
    macs: int = 0
    backward_macs: int = 0
    output_bytes: int = 0
    activation_bytes: int = 0
    uncounted: Counter[str] = field(default_factory=Counter)
    readers: set[str | None] = field(default_factory=set)  # layers that used its output; None is the caller


class Trace(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.precisions: Counter[torch.dtype] = Counter()  # forward MACs in each
        self.backward_failure: str | None = None
        self._model = model
        self._stack: list[str] = []
        self._in_backward = False
        self._values: Values | None = None
        self._failed_in: tuple[BaseException, str, Any] | None = None
        self._arguments: list[tuple[Shape, ...]] = []
        # Autograd numbers its nodes as it makes them, so a number says which layer was running.
        self._numbers: list[int] = [0]
        self._owners: list[str] = [""]
        self._weights = {storage: one for one in model.parameters() if (storage := _storage(one))}
        self._resident = {*self._weights, *map(_storage, model.buffers())}
        self._saved, self._produced = set(self._resident), set(self._resident)
        self._producers: dict[StorageWeakRef | None, str] = {}
        self.writes_weights = False
        self._undoing = ExitStack()  # of those writes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under `isolated`, and skipping would import the compiler

    def run(self, given: Example, meta: bool) -> None:
        example = given.fresh(meta)
        self._values = Values(example, given) if meta else None
        self._produced.update(map(_storage, tensors_in(example)))
        with self._undoing, without_fast_path(), following(self._model, self._enter, self._leave):
            try:
                with torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor), self:
                    output = self._model(*example.args, **example.kwargs)
            except Exception as error:
                raise ProfileError(self._explain(error, example)) from error
            self._note_readers(output, None)
            self._in_backward, self._values = True, None
            try:
                with torch.autograd.set_multithreading_enabled(False), self:
                    backward(output)
            except Exception as error:
                self.backward_failure = _first_line(error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _formulas.is_known(func) and hasattr(func, "decompose"):
            with self:  # under inference mode, `linear` and the like arrive whole
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        self._back_up(func, args, kwargs)
        result = func(*args, **kwargs) if self._values is None else self._values.call(func, args, kwargs)
        if not self._in_backward:
            layer = self._stack[-1] if self._stack else ""
            if not getattr(func, "is_view", False):
                self._note_readers(args, layer)
        elif self._stack or torch.is_grad_enabled():
            return result  # checkpointing runs the forward pass again, which is no work of the model's
        else:
            node = current_node()
            layer = self._owners[bisect_right(self._numbers, node._sequence_nr()) - 1] if node else ""
        tally, macs = self.tallies[layer], _formulas.count(func, args, result)
        if macs is None:
            tally.uncounted[str(getattr(func, "overloadpacket", func))] += 1
        elif self._in_backward:
            tally.backward_macs += macs
        elif macs:
            tally.macs += macs
            self.precisions[tensors_in(args)[0].dtype] += macs
        return result

    def _enter(self, name: str, _: nn.Module, arguments: Any) -> None:
        self._stack.append(name)
        self._arguments.append(_shapes(arguments))
        self._mark()

    def _leave(self, name: str, _: nn.Module, output: Any) -> None:
        self._stack.pop()
        inputs = self._arguments.pop()
        self._mark()
        if self._in_backward:
            return
        if (error := sys.exception()) and (self._failed_in is None or self._failed_in[0] is not error):
            self._failed_in = (error, name, inputs)  # the innermost layer is the first to be left
        tally = self.tallies[name]
        tally.calls += 1
        if tally.calls == 1:
            tally.inputs, tally.outputs = inputs, _shapes(output)
        for tensor in tensors_in(output):
            if (storage := _storage(tensor)) not in self._produced:
                self._produced.add(storage)
                self._producers[storage] = name
                tally.output_bytes += tensor.untyped_storage().nbytes() if storage else bytes_of(tensor)

    def _mark(self) -> None:
        self._numbers.append(next_node_number())
        self._owners.append(self._stack[-1] if self._stack else "")

    def _save(self, tensor: Tensor) -> Tensor:
        if (storage := _storage(tensor)) is None or storage not in self._saved:
            self._saved.add(storage)
            size = tensor.untyped_storage().nbytes() if storage else bytes_of(tensor)
            self.tallies[self._stack[-1] if self._stack else ""].activation_bytes += size
        return tensor.detach()

    def _note_readers(self, values: Any, reader: str | None) -> None:
        for tensor in tensors_in(values):
            if (producer := self._producers.get(_storage(tensor))) is not None:
                self.tallies[producer].readers.add(reader)

    def _back_up(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """The replica shares its weights' memory, and some layers write to theirs: a codebook, `max_norm`."""
        schema = getattr(func, "_schema", None)
        if schema is None or not schema.is_mutable:
            return
        for place, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in tensors_in(args[place] if place < len(args) else kwargs.get(argument.name)):
                    if not tensor.is_meta and self._weights.pop(_storage(tensor), None) is not None:  # type: ignore[arg-type]
                        self._undoing.callback(
                            tensor.untyped_storage().copy_, tensor.untyped_storage().clone()
                        )
                        self.writes_weights = True

    def _explain(self, error: Exception, example: Example) -> str:
        given = ", ".join(f"{_text(one)} {str(one.dtype)[6:]} on {one.device}" for one in tensors_in(example))
        message = f"The model failed on the input ({given or 'no tensors'})"
        if self._failed_in is not None and self._failed_in[1]:
            _, name, shapes = self._failed_in
            kind = type(self._model.get_submodule(name)).__name__
            got = ", ".join("x".join(map(str, shape)) for shape in shapes) or "no tensors"
            message += f", in layer {name or ROOT} ({kind}), which got {got}"
        if "meta" in str(error).lower():
            message += ". On the meta device tensors have no values, so try a real one"
        return f"{message}: {_first_line(error)}"


def _storage(tensor: Tensor) -> StorageWeakRef | None:
    """Names the memory under a tensor, also on the meta device, and keeps none alive."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def _shapes(value: Any) -> tuple[Shape, ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested)


def _text(tensor: Tensor) -> str:
    return "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
