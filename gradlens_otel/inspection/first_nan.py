"""`diagnose`: one step under close watch, to find the first module that yields NaN or infinity."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradlens_otel.tensors import tensors_in
from gradlens_otel.torch_access.copier import is_readable
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_FORWARD, FORWARD
from gradlens_otel.torch_access.hooks.internals import (
    current_backward,
    eagerly,
    is_transformed,
    no_grad_no_modes,
)
from gradlens_otel.torch_access.model.layout import ROOT, Layout, roots_of

Source = Literal["input", "weight", "forward", "loss", "backward", "update"]

_MESSAGES: dict[Source, str] = {
    "input": "The input of {} holds {}, as it comes from outside the model.",
    "weight": "The weights or buffers of {} hold {}, and so does its output.",
    "forward": "{} is the first module that yields {}{}.",
    "loss": "Every module's output is finite, but the loss is not: look at the loss function and the targets.",
    "backward": "The forward pass is finite. The backward pass of {} is the first to yield {}{}.",
    "update": "The forward and backward passes are finite, but after the step the weights of {} hold {}.",
}


@dataclass(frozen=True)
class Diagnosis:
    """It is true if something was found."""

    layer: str | None
    source: Source | None
    message: str

    def __bool__(self) -> bool:
        return self.source is not None

    def __str__(self) -> str:
        return self.message


def diagnose(model: nn.Module | Mapping[str, nn.Module], step_fn: Callable[[], object]) -> Diagnosis:
    """Call `step_fn()` once, and find the first module that yields NaN or infinity.

    `step_fn` runs the forward pass and returns the loss. If it does not call `backward()`, the gradients are
    computed here, and `.grad` is left alone. Compiled code runs eagerly. This waits for the device at each module.
    """
    if not callable(step_fn):
        raise TypeError(f"diagnose() needs a function that runs one step, not a {type(step_fn).__name__}.")
    watch = _Watch(Layout(roots_of(model)))
    with watch.hooks, eagerly(), BEFORE_FORWARD.listening(watch.before), FORWARD.listening(watch.after):
        try:
            loss = step_fn()
        except Exception:
            if watch.forward is None:
                raise
            return watch.forward  # many operations raise when they are given NaN
        return watch.verdict(loss)


class _Watch:
    def __init__(self, layout: Layout) -> None:
        self.hooks = ExitStack()
        self.forward: Diagnosis | None = None
        self._layout = layout
        self._backward: Diagnosis | None = None
        # The calls in progress, and what was wrong with their input.
        self._open: list[tuple[str, str | None]] = []
        self._nodes: set[Any] = set()
        self._calls = 0
        self._ran_backward = False

    def before(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if (layer := self._name(module)) is not None:
            self._claim(inputs, self._open[-1][0] if self._open else None)
            self._open.append((layer, _flaw(inputs[:1]) or _flaw(inputs[1:], masks=True)))

    def after(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if (layer := self._name(module)) is None or not self._open:
            return
        self._calls += 1
        self._claim(output, layer)
        calls, flaw = self._open[:], _flaw(output, masks=torch.is_grad_enabled())
        self._open.pop()
        if self.forward is not None or flaw is None:
            return
        if _flaw([*module.parameters(recurse=False)]) or _flaw([*module.buffers(recurse=False)]) == "NaN":
            self.forward = _found("weight", layer, flaw)
        elif calls[-1][1] is None:
            self.forward = _found("forward", layer, flaw, ", from finite input")
        elif clean := [name for name, fed in calls if fed is None]:
            where = f", in its own code before it calls {layer}"
            self.forward = _found("forward", clean[-1], calls[-1][1], where)
        else:
            self.forward = _found("input", layer, calls[-1][1])

    def verdict(self, loss: object) -> Diagnosis:
        if self.forward is not None:
            return self.forward
        if not self._calls:
            raise ValueError("diagnose(): step_fn did not call the model, or only where hooks cannot see.")
        if _flaw(torch.tensor(loss) if isinstance(loss, float) else loss):
            return _found("loss", None)
        trainable = [parameter for parameter in self._layout.parameters if parameter.requires_grad]
        if isinstance(loss, Tensor) and loss.requires_grad and trainable and not self._ran_backward:
            self._claim(loss, None)
            torch.autograd.grad(loss.sum(), trainable, allow_unused=True)
        if self._backward is not None:
            return self._backward
        names = self._layout.names
        for owner, parameter in zip(names.owners, self._layout.parameters, strict=True):
            if parameter.requires_grad and (flaw := _flaw(parameter)):
                return _found("update", names.layers[owner], flaw)
        if self._ran_backward:
            return Diagnosis(None, None, "All is finite in the forward and backward passes.")
        return Diagnosis(None, None, "All is finite in the forward pass; there was no backward pass.")

    def _name(self, module: nn.Module) -> str | None:
        known = self._layout.modules.get(id(module))
        return None if known is None or is_transformed() or current_backward() != -1 else known[0]

    def _claim(self, value: Any, layer: str | None) -> None:
        """The autograd nodes that have come since the last claim are `layer`'s, or else outside the model."""
        nodes = [tensor.grad_fn for tensor in tensors_in(value)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes and node.next_functions:
                self._nodes.add(node)
                self.hooks.enter_context(node.register_hook(self._node_hook(layer, node.name())))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _node_hook(self, layer: str | None, operation: str) -> Callable[..., None]:
        def hook(leaving: Any, entering: Any) -> None:
            self._ran_backward = True
            if self._backward is None and (flaw := _flaw(entering)):
                message = f"The forward pass is finite, but the loss function's gradient holds {flaw}."
                self._backward = Diagnosis(None, "backward", message)
            elif self._backward is None and (flaw := _flaw(leaving)):
                self._backward = _found("backward", layer, flaw, f", in {operation}")

        return hook


def _found(source: Source, layer: str | None, *details: object) -> Diagnosis:
    shown = {None: "the code outside the model", ROOT: "the model's own forward()"}.get(layer, layer)
    return Diagnosis(layer, source, _MESSAGES[source].format(shown, *details))


@no_grad_no_modes
def _flaw(value: Any, masks: bool = False) -> str | None:
    """With `masks`, minus infinity is let pass in what needs no gradient: attention masks hold it on purpose."""
    flaw = None
    for given in tensors_in(value):
        tensor = given.to_local() if hasattr(given, "to_local") else given
        floats = tensor.is_floating_point() and tensor.element_size() > 1
        if not floats or tensor.is_nested or not is_readable(tensor):
            continue
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
        if tensor.isnan().any():
            return "NaN"
        if (tensor.isposinf() if masks and not given.requires_grad else tensor.isinf()).any():
            flaw = "infinity"
    return flaw
