"""Shows the torch functions that a watched model calls in a training forward pass, and the layer that calls each."""

import threading
from collections.abc import Callable
from itertools import dropwhile
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradlens_otel.guard import Guard
from gradlens_otel.torch_access.hooks import entries
from gradlens_otel.torch_access.hooks.forward import ForwardHook
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_FORWARD, FORWARD
from gradlens_otel.torch_access.hooks.internals import (
    compiler_has_run,
    current_backward,
    is_capturing,
    is_transformed,
    no_compile,
)
from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.stacks import stack_of

Handler = Callable[..., None]  # of the layer's name, the result, and the function's own arguments

_ALWAYS_CALLED: dict[int, bool] = torch.nn.modules.module._global_forward_hooks_always_called


class FunctionWatch(TorchFunctionMode):
    """The mode is on only within the outermost watched module. So evaluation keeps torch's fast paths, and neither
    backward nor the optimizer meets it. Nor does compiled code, which would be compiled again."""

    def __init__(
        self,
        hook: ForwardHook,
        guard: Guard,
        handlers: list[dict[Any, Handler]],
        on_module: Callable[[nn.Module | None], None],
    ) -> None:
        """`on_module` hears of each module that begins, and gets None as a pass ends."""
        super().__init__()
        self._hook, self._guard, self._handlers, self._on_module = hook, guard, handlers, on_module
        self._running: list[tuple[str, nn.Module]] = []
        self._key: int | None = None
        self._thread = 0
        self._patches = Patches()
        self.saw_pass = False  # since it was attached
        self.gave_up = False  # for good, since the model's passes hold compiled code or run inside some

    def attach(self) -> None:
        self.saw_pass = False
        if hasattr(*(place := entries.compiled_call())):
            self._patches.function(*place, self._compiled_called)
        else:
            self.gave_up = (
                self.gave_up or compiler_has_run()
            )  # an older torch, which does not show such calls
        BEFORE_FORWARD.add(self._before)
        FORWARD.add(self._after)
        (self._key,) = [key for key, listener in FORWARD.listeners.items() if listener == self._after]
        _ALWAYS_CALLED[self._key] = True  # also when the module raises

    def detach(self) -> None:
        self._patches.undo()
        if self._key is not None:
            _ALWAYS_CALLED.pop(self._key, None)
            BEFORE_FORWARD.remove(self._before)
            FORWARD.remove(self._after)
            self._key = None
        self._leave()  # after an interrupt, which no hook hears of

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for handlers in self._handlers:
            if (handler := handlers.get(function)) is not None and self._running and not is_transformed():
                self._guard(handler, self._running[-1][0], result, *args, **(kwargs or {}))
        return result

    @no_compile
    def _before(self, module: nn.Module, _: object) -> None:
        known = self._hook.layout.modules.get(id(module))
        if known is None or threading.get_ident() != self._hook.thread:
            return
        if self._running and self._running[0][1] is module:
            self._leave()  # an interrupt has ended its last call
        if not self._running:
            training = current_backward() == -1 and torch.is_grad_enabled()  # and not recomputing
            if not training or self._hook.compiled or is_transformed() or is_capturing():
                return
            self.gave_up = self.gave_up or _inside_compiled_call()
            if self.gave_up:
                return
            self._thread, self.saw_pass = threading.get_ident(), True
        self._running.append(known)
        if len(self._running) == 1:
            torch._C._push_on_torch_function_stack(self)
        self._on_module(module)

    @no_compile
    def _after(self, module: nn.Module, *_: object) -> None:
        if self._running and self._running[-1][1] is module and threading.get_ident() == self._thread:
            if len(self._running) > 1:
                self._running.pop()
            else:
                self._leave()

    def _compiled_called(self, original: Callable[[], bool]) -> bool:
        """The mode is off within a function that it has passed on, such as a custom operator."""
        if self._running and self in _modes():
            self.gave_up = True
            self._leave()
        return original()

    def _leave(self) -> None:
        if self._running and threading.get_ident() == self._thread:
            # The user's modes under ours are not lifted, since an interrupt would lose them.
            ours_and_above = list(dropwhile(lambda mode: mode is not self, _modes()))
            for _ in ours_and_above:
                torch._C._pop_torch_function_stack()
            for mode in ours_and_above[1:]:
                torch._C._push_on_torch_function_stack(mode)
            self._on_module(None)
        self._running.clear()


def _modes() -> list[Any]:
    return list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def _inside_compiled_call() -> bool:
    """After a graph break, compiled code calls modules as any other does. A wrapper that disables has no callback."""
    home = getattr(entries.compiled_call()[0], "__dict__", None)
    return True in [
        one.f_globals is home and "callback" in one.f_code.co_freevars
        for one in stack_of(threading.get_ident())
    ]
