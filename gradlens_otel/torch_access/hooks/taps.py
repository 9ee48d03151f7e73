"""Hooks for the gradient at a module's output."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradlens_otel.guard import Guard
from gradlens_otel.torch_access.hooks.internals import (
    is_capturing,
    is_transformed,
    no_compile,
    no_grad_no_modes,
)


def carrier_of(output: Tensor) -> Tensor:
    """Linear gives a view for 3-D input, and after an in-place operation a view's own hook never fires."""
    base = output._base
    if base is None or base.grad_fn is None or base.numel() != output.numel():
        return output
    return base if base.is_contiguous() and output.is_contiguous() else output


class Taps:
    """They only look: each hook gives None, so that the gradient goes on as it was."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._handles: list[RemovableHandle] = []

    def on_gradient(self, tensor: Tensor, listener: Callable[[Tensor], None]) -> None:
        if tensor.requires_grad:
            shape = tensor.shape
            hook = self._hook(lambda gradient: listener(gradient.reshape(shape)))
            self._handles.append(carrier_of(tensor).register_hook(hook))

    def on_node(self, node: object, listener: Callable[[Tensor, Tensor], None]) -> None:
        """`listener` gets the gradient that enters an autograd node, and the one that leaves it."""

        def both(leaving: tuple[Tensor | None, ...], entering: tuple[Tensor | None, ...]) -> None:
            if entering[0] is not None and leaving[0] is not None:
                listener(entering[0], leaving[0])

        self._handles.append(node.register_hook(self._hook(both)))  # type: ignore[attr-defined]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _hook(self, listener: Callable[..., None]) -> Callable[..., None]:
        @no_compile
        def hook(*gradients: object) -> None:
            if gradients[0] is not None and not is_transformed() and not is_capturing():
                self._guard(no_grad_no_modes(listener), *gradients)

        hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
        return hook
