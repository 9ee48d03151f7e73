"""Finds the end of a backward pass: after DDP's reduction, and before the user can clip."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradlens_otel.guard import Guard
from gradlens_otel.torch_access.hooks.internals import (
    current_backward,
    current_node,
    has_peers,
    hook_after_accumulation,
    never_compiled_alone,
    no_compile,
    queue_callback,
)
from gradlens_otel.torch_access.waits import Waits

# Parameters. With an older torch, compiled autograd may fail to trace a bare `append`.
THIN_FROM = 4 if torch.__version__ >= "2.13" else sys.maxsize
THIN_AFTER = 20  # backward passes in a row that reached the same parameters in the same order


class BackwardHooks:
    """Calls back once for each backward pass, with the parameters' positions in the order they fired.

    Every parameter has a hook, since any one of them may be unused in a step. Parameter hooks are neither
    copied nor pickled, and work under torch.compile.

    Hooks in Python cost a deep model 5% of a step. So once the order is steady, all but three become a bare `append`.
    A pass that reaches only those is not read, but `missed` tells of it, and from then on all are in Python.
    """

    def __init__(self, waits: Waits, guard: Guard) -> None:
        self.thin = self.resting = False
        self._waits = waits
        self._on_end: Callable[[list[int]], object] = bool
        self._parameters: Sequence[Tensor] = ()
        self.guard = guard
        self._handles: dict[int, Any] = {}  # by the parameter's id, as are the positions
        self._positions: dict[int, int] = {}
        self.fired: deque[Tensor] = deque()
        self._armed: set[int] = set()  # ids, not a flag: a backward that raises runs no callbacks
        self._passing: list[Any] = []  # handles of hooks on nodes, which may outlive the pass
        self._ids: list[int] = []  # of the last pass
        self._order: list[int] = []
        self._steady = 0
        self._has_missed = self._under_ddp = False

    def attach(
        self, parameters: Sequence[Tensor], on_end: Callable[[list[int]], object], under_ddp: bool
    ) -> None:
        self._on_end, self._under_ddp = on_end, under_ddp
        if parameters is self._parameters:
            return
        self.detach()
        self._parameters = parameters
        self.fired = deque(maxlen=16 * len(parameters))
        self._positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        for parameter in parameters:
            with torch._C.DisableTorchFunctionSubclass():  # a lazy parameter refuses every call
                if not (parameter.is_floating_point() or parameter.is_complex()):
                    continue
                if parameter.is_leaf and not parameter.is_inference():
                    self._handles[id(parameter)] = hook_after_accumulation(parameter, self._hook)

    def detach(self) -> None:
        for handle in (*self._handles.values(), *self._passing):
            handle.remove()
        self._passing.clear()
        self._handles.clear()
        self._parameters = ()
        self.fired.clear()
        self._ids, self._order, self._steady, self.thin = [], [], 0, False

    def rest(self, resting: bool) -> None:
        """Passes go unreported meanwhile. Call it between two."""
        self.resting = resting
        self.fired.clear()

    def missed(self) -> bool:
        """Whether a backward pass has ended unnoticed. Only thinned hooks can miss one."""
        if self.resting or not self.fired or current_backward() != -1:
            return False
        self._has_missed = True
        self.fired.clear()
        self._thin_out(())
        return True

    @never_compiled_alone
    def _hook(self, parameter: Tensor) -> None:
        if (
            is_dynamo_compiling() or self.resting
        ):  # the first by compiled autograd, whose graph must not break here
            return
        self.fired.append(parameter)
        if (task := current_backward()) == -1:
            self.fired.clear()
        elif task not in self._armed:
            self._armed.add(task)
            queue_callback(self._after_pass)

    @no_compile
    def _arm(self, *_: object) -> None:
        if (task := current_backward()) != -1 and task not in self._armed:
            self._armed.add(task)
            queue_callback(self._after_pass)

    @no_compile
    def _after_pass(self, reduced: bool = False) -> None:
        if (node := current_node()) is not None:
            # Reentrant checkpointing runs a backward inside a node. The outer one is what counts.
            return self.guard(self._arm_after, node)
        if reduced:
            self.guard(self._waits.end_reduction)
        elif has_peers() and self._parameters:
            # DDP finishes its all-reduce in a callback of its own; queuing twice puts ours after it.
            queue_callback(partial(self._after_pass, reduced=True))
            return self.guard(self._waits.begin_reduction, self._under_ddp)
        while self._passing:
            self._passing.pop().remove()
        ids = list(map(id, self.fired))
        self.fired.clear()
        self._armed.clear()
        self._steady += 1
        if ids != self._ids or self._steady == THIN_AFTER:
            self.guard(self._follow_order, ids)
        self._on_end(self._order)

    def _arm_after(self, node: Any) -> None:
        node.register_hook(self._arm)
        # An older torch does not call a hook that was added while its node ran.
        if following := next((one for one, _ in node.next_functions if one is not None), None):
            self._passing.append(following.register_prehook(self._arm))

    def _follow_order(self, ids: list[int]) -> None:
        if ids != self._ids:
            self._ids, self._steady = ids, 0
            self._order = [self._positions[one] for one in ids if one in self._positions]
            if self.thin:
                self._thin_out(())
        elif len(ids) >= THIN_FROM and not self._has_missed:
            self._thin_out(set(ids) - {ids[0], ids[len(ids) // 2], ids[-1]})

    def _thin_out(self, ids: Collection[int]) -> None:
        self.thin = bool(ids)
        for one, handle in self._handles.items():
            if (hooks := handle.hooks_dict_ref()) is not None and handle.id in hooks:
                hooks[handle.id] = self.fired.append if one in ids else self._hook
