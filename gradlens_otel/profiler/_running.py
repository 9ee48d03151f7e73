"""Calling a replica so that nothing outside it changes, and following which layer is running."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradlens_otel.tensors import map_tensors, tensors_in
from gradlens_otel.tools._random import RandomState
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_FORWARD, FORWARD
from gradlens_otel.torch_access.hooks.internals import eagerly


class Example(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def fresh(self, meta: bool = False) -> "Example":
        """A copy for the model to change in place or to send gradients to. Equal tensors stay one."""
        copies: dict[int, Tensor] = {}

        def copied(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                plain = tensor.detach().to("meta") if meta else tensor.detach().clone()
                copies[id(tensor)] = plain.requires_grad_().clone() if tensor.requires_grad else plain
            return copies[id(tensor)]

        return Example(map_tensors(copied, self.args), map_tensors(copied, self.kwargs))


@contextmanager
def isolated() -> Iterator[None]:
    """Gradients on, compiled functions run as written, and the generators put back afterwards."""
    with ExitStack() as stack:
        stack.callback(RandomState().restore)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # One call under a dispatch mode would leave a compiled function running eagerly for good.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(eagerly())
        yield


def backward(output: Any) -> None:
    """From the output's `loss` if it has one, else from all of it."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    ends = [end for end in tensors_in(loss if isinstance(loss, Tensor) else output) if end.requires_grad]
    if ends:
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])


@contextmanager
def following(
    model: nn.Module,
    enter: Callable[[str, nn.Module, Any], None],
    leave: Callable[[str, nn.Module, Any], None],
) -> Iterator[None]:
    """Tell of each module's call, with its name and its arguments or output.

    A module with several names goes by the one under its caller.
    """
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(id(module), []).append(name)
    stack = [""]

    def before(module: nn.Module, args: Any, kwargs: Any = None) -> None:
        own = names[id(module)]
        stack.append(next((name for name in own if name.startswith(f"{stack[-1]}.")), own[0]))
        enter(stack[-1], module, (args, kwargs))

    def after(module: nn.Module, _: Any, output: Any) -> None:
        if len(stack) > 1 and stack[-1] in names[id(module)]:
            leave(stack.pop(), module, output)

    with ExitStack() as hooks:
        scripted = {id(module) for module in model.modules() if isinstance(module, torch.jit.ScriptModule)}
        for module in model.modules():
            if id(module) not in scripted:
                hooks.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
        if scripted:  # these take no hooks of their own

            def only_scripted(hook: Callable[..., None]) -> Callable[..., None]:
                return lambda module, *rest: hook(module, *rest) if id(module) in scripted else None

            hooks.enter_context(BEFORE_FORWARD.listening(only_scripted(before)))
            hooks.enter_context(FORWARD.listening(only_scripted(after)))
        yield
