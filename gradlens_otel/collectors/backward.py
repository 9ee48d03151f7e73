"""Finds the end of a backward pass: after DDP's reduction, and before the user can clip."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradlens_otel.collectors.internals import (
    current_backward,
    current_node,
    has_peers,
    queue_callback,
    untraced,
)
from gradlens_otel.guard import Guard

_register: Any = Tensor.register_post_accumulate_grad_hook


class BackwardHooks:
    """Calls `on_end` once for each backward pass, with the parameters' positions in the order they fired.

    Every parameter has a hook, since any one of them may be unused in a step. Parameter hooks are neither
    copied nor pickled, and work under torch.compile.
    """

    def __init__(
        self, on_end: Callable[[list[int]], None], before_reduction: Callable[[], None], guard: Guard
    ) -> None:
        self._before_reduction = before_reduction
        self._on_end = on_end
        self._guard = guard
        self._handles: list[Any] = []
        self._fired: list[int] = []
        self._armed: set[int] = set()  # ids, not a flag: a backward that raises runs no callbacks

    def attach(self, parameters: Sequence[Tensor]) -> None:
        self.detach()
        for position, parameter in enumerate(parameters):
            with torch._C.DisableTorchFunctionSubclass():  # a lazy parameter refuses every call
                if not (parameter.is_floating_point() or parameter.is_complex()):
                    continue
                if not parameter.is_leaf or parameter.is_inference():
                    continue
                # torch refuses a hook on a frozen parameter, but keeps one that it has.
                trainable = parameter.requires_grad
                parameter.requires_grad = True
                try:
                    handle = _register(parameter, self._hook(position))
                    self._handles.append(handle)
                finally:
                    parameter.requires_grad = trainable

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._fired.clear()

    def _hook(self, position: int) -> Callable[[Tensor], None]:
        note, armed, arm = self._fired.append, self._armed, self._arm

        @untraced
        def hook(_: Tensor) -> None:
            note(position)
            if current_backward() not in armed:
                arm()

        return hook

    @untraced
    def _arm(self, *_: object) -> None:
        task = current_backward()
        if task == -1 or not self._guard.enabled:
            self._fired.clear()
        elif task not in self._armed:
            self._armed.add(task)
            self._guard(queue_callback, self._after_pass)

    @untraced
    def _after_pass(self) -> None:
        if (node := current_node()) is not None:
            # Reentrant checkpointing runs a backward inside a node. The outer one is what counts.
            self._guard(node.register_hook, self._arm)
        elif has_peers():
            # DDP finishes its all-reduce in a callback of its own; queuing twice puts ours after it.
            self._guard(queue_callback, self._finish)
            self._guard(self._before_reduction)
        else:
            self._finish()

    @untraced
    def _finish(self) -> None:
        fired = self._fired.copy()
        self._fired.clear()
        self._armed.clear()
        self._on_end(fired)
