"""Attaching a function to a choice of layers."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from gradlens_otel.config import known
from gradlens_otel.guard import logger
from gradlens_otel.tensors import map_tensors, tensors_in
from gradlens_otel.tools._choice import is_compiled, layers
from gradlens_otel.torch_access.hooks.taps import carrier_of

Kind = Literal["input", "output", "input_gradient", "output_gradient"]
Hook = Callable[[str, nn.Module, Any], Any]


class Hooks(AbstractContextManager["Hooks"]):
    """Hooks on some layers, until `remove()` or the end of a `with` block."""

    def __init__(self, model: nn.Module, chosen: dict[str, nn.Module], kind: Kind, hook: Hook) -> None:
        known(kind, get_args(Kind), "There is no kind", ValueError)
        if not callable(hook):
            raise TypeError(f"The hook must be a function, not a {type(hook).__name__}.")
        for name, module in chosen.items():
            if isinstance(module, torch.jit.ScriptModule):
                raise TypeError(f"{name} is scripted, and takes no hooks.")
        if is_compiled(model):
            remedy = "Call the model without torch.compile."
            logger.warning("gradlens-otel: compiled code may pass hooks by. %s", remedy)
        self.layers = tuple(chosen)
        self._kind, self._hook = kind, hook
        self._handles = [
            module.register_forward_pre_hook(_Uncopied(self._before, name, module), with_kwargs=True)
            if kind.startswith("input")
            else module.register_forward_hook(_Uncopied(self._after, name, module))
            for name, module in chosen.items()
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self._hook if self._kind == "input" else self._follow
        return call(name, module, (args, kwargs))

    def _after(self, name: str, module: nn.Module, _: Any, output: Any) -> Any:
        call = self._hook if self._kind == "output" else self._follow
        return call(name, module, output)

    def _follow(self, name: str, module: nn.Module, value: Any) -> None:
        """Hooks on the tensors, since a module's backward hooks raise beside an in-place operation."""
        needed = [tensor for tensor in tensors_in(value) if tensor.requires_grad]
        if not needed or not torch.is_grad_enabled():
            return
        places = iter(range(len(needed)))
        # Only numbers and shapes may be kept, or the graph would hold itself.
        form = map_tensors(
            lambda one: torch.tensor(next(places) if one.requires_grad else -1, device="cpu"), value
        )
        sources, views = zip(*map(_source, needed), strict=True)
        handles: list[Any] = []

        def arrived(gradients: Any) -> None:
            handles.pop().remove()  # a leaf outlives the step, and would report each later one again
            found = [None if one is None else view(one) for view, one in zip(views, gradients, strict=True)]
            if self._handles:
                self._hook(name, module, map_tensors(lambda place: [*found, None][int(place)], form))

        if len(sources) == 1:  # unlike the other, this also works on a leaf under autograd.grad
            handles.append(sources[0].register_hook(lambda gradient: arrived([gradient])))
        else:
            handles.append(torch.autograd.graph.register_multi_grad_hook(sources, arrived))


def attach(
    model: nn.Module,
    hook: Hook,
    kind: Kind = "output",
    *,
    names: str | Iterable[str] | None = None,
    types: type | Iterable[type] | None = None,
    indices: int | Iterable[int] | None = None,
    depth: int | None = None,
) -> Hooks:
    """Call `hook(name, module, value)` for the chosen layers. See `layers` for the choice.

    An input is `(args, kwargs)`, and a gradient has the structure of what it belongs to. For an input or an
    output, a result other than None takes the value's place.
    """
    return Hooks(model, layers(model, names=names, types=types, indices=indices, depth=depth), kind, hook)


class _Uncopied:
    """A hook for one module. A copy or a saved file of the model gets one that does nothing."""

    def __init__(self, call: Callable[..., Any], name: str, module: nn.Module) -> None:
        self._call, self._name, self._module = call, name, module

    def __call__(self, module: nn.Module, *values: Any) -> Any:
        return self._call(self._name, module, *values) if module is self._module else None

    def __deepcopy__(self, memo: object) -> Callable[..., None]:
        return _inert

    def __reduce__(self) -> tuple[Any, ...]:
        # The file must load without this package. Logging at level 0 takes any arguments, and does nothing.
        return (functools.partial, (logger.log, 0, ""))


def _inert(*_: object) -> None:
    return None


def _source(tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The tensor to hook, and what gives its gradient the shape of `tensor`."""
    shape = tensor.shape
    if tensor.grad_fn is not None and (carrier := carrier_of(tensor)) is not tensor:
        return carrier, lambda gradient: gradient.reshape(shape)
    return tensor, lambda gradient: gradient
