"""The places where torch begins a module's call, compiled code, a backward pass and a loader's batch."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from gradlens_otel.records import Loader
from gradlens_otel.torch_access.hooks import global_hooks
from gradlens_otel.torch_access.stacks import callers_variable

Place = tuple[Any, str]  # a module or a class, and a function of it

BACKWARD_PASS: Place = (torch.autograd, "_engine_run_backward")  # of backward() and of grad()
LOADER_START: Place = (DataLoader, "__iter__")
LOADER_BATCH: Place = (_BaseDataLoaderIter, "__next__")

# Whether vmap or the like is running, whose tensors must not outlive it.
is_mapped: Callable[[], bool] = torch._C._are_functorch_transforms_active

_keys = count(-1_000_000, -1)


def compiled_call() -> Place:
    """A question that torch asks just before it enters any compiled code, from version 2.6 on."""
    return sys.modules.get("torch._dynamo.eval_frame"), "_is_skip_guard_eval_unsafe_stance"


def call_arguments() -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Of the module or the compiled code whose call has brought us here. A global hook is not given the keywords."""
    names = ("inner", "_call_impl", "compile_wrapper", "_fn")
    args, kwargs = (
        callers_variable(one, lambda code: code.co_name in names, _is_there) for one in ("args", "kwargs")
    )
    return args or (), kwargs or {}


def _is_there(value: object) -> bool:
    return value is not None


def is_first_batch(batches: Any) -> bool:
    return not getattr(batches, "_num_yielded", 1)


def loader_of(batches: Any) -> Loader:
    workers, persistent, pinned = (
        getattr(batches, f"_{name}", 0) for name in ("num_workers", "persistent_workers", "pin_memory")
    )
    return Loader(int(workers), bool(persistent), bool(pinned))


class NextCall:
    """A global pre-hook that is cheap enough to set in each step, and to lift at the model's first call.

    Compiled code may be guarded on the table. So the hook leaves it when any such code is entered, or compiled.
    """

    def __init__(self, hook: Callable[[nn.Module, object], None]) -> None:
        self._hook, self._key, self._table = hook, next(_keys), global_hooks.BEFORE_FORWARD.table
        self.wanted = False
        self.barred = False  # for good, since compiled code may meet it all the same
        self._compiling = False
        # These two are asked in every step, and so make no call in Python.
        self.hide = partial(self._table.pop, self._key, None)
        self.is_set = partial(self._table.__contains__, self._key)

    def open(self) -> None:
        global_hooks.add_guest(self._key)

    def close(self) -> None:
        self.lift()
        global_hooks.remove_guest(self._key)

    def set(self) -> None:
        self.wanted = True
        if not (self._compiling or self.barred):
            self._table[self._key] = self._hook
            if self._compiling:  # on another thread, since just now
                self.hide()

    def lift(self) -> None:
        self.wanted = False
        self._table.pop(self._key, None)

    def on_compile(self, begins: bool, reason: str = "") -> None:
        self._compiling = begins
        self.barred |= "_global_forward_pre_hooks" in reason or not hasattr(*compiled_call())
        self.hide()
