"""torch's process-wide hooks, shared by all monitors, and used so that other code does not notice.

torch loops over its tables of hooks with no lock, so a table that changes raises in whichever thread is
in the loop. A copy cannot take a table's place either, since users' handles point at the original.
"""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gradlens_otel.torch_access.hooks.internals import (
    compiler_idle,
    is_exporting,
    is_first_compilation,
    may_break_graph,
    never_compiled_alone,
    no_compile,
)

Listener = Callable[..., None]

_KEY = -1  # torch's own count from 0. Compiled code is guarded on the keys, so ours is always the same.
_modules: Any = torch.nn.modules.module
_warns_of_hooks = getattr(_modules, "_has_any_global_hook", None)

_guests: set[int] = set()  # the keys of our hooks that go into a table by themselves

# Held for moments, to add or remove a listener. The compiler waits for it, so nothing is compiled under it.
lock = threading.RLock()


class GlobalHook:
    """One table. `view` is the method through which torch loops over it.

    While there are listeners, the table has a `view` of its own, which gives a copy with them at its end.
    """

    def __init__(self, module: Any, name: str, view: str, breaks_graphs: bool = False) -> None:
        table, home = getattr(module, name), vars(module)
        self.listeners: dict[int, Listener] = {}  # replaced, and never changed
        self.shown = False
        self.table, self._view = table, view

        @never_compiled_alone
        def stand_in(*arguments: Any) -> None:
            """What the compiler sees of us."""
            if not is_dynamo_compiling() or (breaks_graphs and may_break_graph()):
                for listener in self.listeners.values():
                    listener(*arguments)

        @never_compiled_alone
        def copied() -> Any:
            hooks = dict(OrderedDict.items(table))
            if is_dynamo_compiling():
                hooks[_KEY] = stand_in
            elif sys._getframe(1).f_globals is home:  # to any other reader, the table is as it is
                hooks.pop(_KEY, None)
                hooks |= self.listeners
                if not self.listeners:  # the last one left during a compilation
                    self.settle()
            return hooks.items() if view == "items" else hooks.values()

        self._stand_in, self._copied = stand_in, copied

    @no_compile
    def add(self, listener: Listener) -> None:
        """It must be `no_compile`, and give None."""
        with lock:
            if listener not in self.listeners.values():
                self.listeners = self.listeners | {min(self.listeners, default=_KEY) - 1: listener}
            self.settle()

    @no_compile
    def remove(self, listener: Listener) -> None:
        with lock:
            self.listeners = {key: one for key, one in self.listeners.items() if one != listener}
            self.settle()

    def settle(self) -> None:
        with lock:
            self._show(bool(self.listeners))

    def _show(self, shown: bool) -> None:
        if shown:
            setattr(self.table, self._view, self._copied)
            if _guests.issuperset(self.table):  # torch skips an empty table, and so no thread is in this one
                self.table[_KEY] = self._stand_in
        else:
            self.table.pop(_KEY, None)
            vars(self.table).pop(self._view, None)
        self.shown = shown


class CallHook(GlobalHook):
    """A table for modules' calls. Ours leaves it for a strict export, and for a function's first compilation.

    The export refuses any hook. Dynamo guards on one, and so compiles again once it has gone, or fails if
    that happens meanwhile.
    """

    def __init__(self, name: str) -> None:
        super().__init__(_modules, name, "items")
        self.absences = 0  # when this has changed, listeners may have missed calls
        self._insisting = 0

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """For a tool that must see all of this thread's calls, whatever is being compiled."""
        thread = threading.get_ident()

        @no_compile
        def on_this_thread(*arguments: Any) -> None:
            if threading.get_ident() == thread:
                listener(*arguments)

        with lock:
            self._insisting += 1
        try:
            self.add(on_this_thread)
            yield
        finally:
            with lock:
                self._insisting -= 1
                self.remove(on_this_thread)

    def settle(self, allowed: bool | None = None) -> None:
        """While any thread compiles, only the compiler's word on whether the hook is `allowed` changes anything."""
        with lock, compiler_idle() as idle:
            if self._insisting or allowed is False:
                shown = self._insisting > 0
            elif idle or allowed:
                shown = bool(self.listeners) and (self.shown or not is_exporting())
            else:
                shown = self.shown
            self.absences += bool(self.listeners) and not shown
            if shown:  # before the hook shows, and after it has gone
                _follow_compiler(True)
            self._show(shown)
            listened = bool(FORWARD.listeners or BEFORE_FORWARD.listeners)
            _follow_compiler(listened or FORWARD.shown or BEFORE_FORWARD.shown)


_optimizers = sys.modules["torch.optim.optimizer"]
OPTIMIZER_STEP = GlobalHook(_optimizers, "_global_optimizer_post_hooks", "values", breaks_graphs=True)
BEFORE_OPTIMIZER_STEP = GlobalHook(_optimizers, "_global_optimizer_pre_hooks", "values", breaks_graphs=True)
NEW_CHILD = GlobalHook(_modules, "_global_module_registration_hooks", "values")
FORWARD = CallHook("_global_forward_hooks")
BEFORE_FORWARD = CallHook("_global_forward_pre_hooks")


def add_guest(key: int) -> None:
    with lock:
        _guests.add(key)
        FORWARD.settle()


def remove_guest(key: int) -> None:
    with lock:
        _guests.discard(key)
        FORWARD.settle()


def _follow_compiler(wanted: bool) -> None:
    """Hear of each compilation, and keep compiled modules from warning of a hook that ignores them."""
    usual, ours = _warns_of_hooks, has_other_hooks
    if usual is not None and _modules._has_any_global_hook in (usual, ours):
        _modules._has_any_global_hook = ours if wanted or _guests else usual
    if (handler := getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)) is not None:
        for name, callback in (("start_callbacks", _before_compiling), ("end_callbacks", _after_compiling)):
            if (callback in (known := getattr(handler, name))) != wanted:
                others = [one for one in known if one is not callback]
                setattr(handler, name, [*others, callback] if wanted else others)


def has_other_hooks() -> bool:
    keys = {*FORWARD.table, *BEFORE_FORWARD.table, *_modules._global_backward_hooks}
    return bool(keys - _guests - {_KEY} or _modules._global_backward_pre_hooks)


@no_compile
def _before_compiling(*_: object) -> None:
    if is_first_compilation():  # a later one may be due to the hook, and would then come again and again
        FORWARD.settle(allowed=False)
        BEFORE_FORWARD.settle(allowed=False)


@no_compile
def _after_compiling(*_: object) -> None:
    for listener in FORWARD.listeners.values():  # one may now see that its model is compiled, and leave
        getattr(getattr(listener, "__self__", None), "after_compiling", bool)()
    FORWARD.settle(allowed=True)
    BEFORE_FORWARD.settle(allowed=True)


# The thread that held the lock is not in the child.
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
