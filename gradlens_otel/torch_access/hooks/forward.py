"""Follows the training thread's calls of the watched modules, only while something needs that.

A hook on a module would travel with `deepcopy` and break `torch.save`. A global one, filtered by id, does not.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.global_hooks import FORWARD, NEW_CHILD, lock
from gradlens_otel.torch_access.hooks.internals import is_exporting, no_compile, on_autograd_thread
from gradlens_otel.torch_access.model.layout import Layout, is_a, is_compiled

Listener = Callable[[str, nn.Module, tuple[Any, ...], Any], None]


class ForwardHook:
    """Tells `listener` of each watched module's call, and notes the time of the last."""

    def __init__(self, layout: Layout, thread: int) -> None:
        self.listener: Listener | None = None
        # Signs of life, on the monotonic clock.
        self.last_update = self.last_training_call = self.last_other_call = 0.0
        self.unbroken = True  # it missed no call of the last sampled step
        self.compiled = False  # once true, no hook is attached, since it would see nothing
        self.tapped = False  # and then something else gives activations
        self.thread = thread
        self._wrappers: tuple[weakref.ref[nn.Module], ...] = ()  # from torch.compile, of watched modules
        self.attached = self._closed = False
        self.follow(layout)
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            for wrapper in instances(frames.OptimizedModule):
                if self._is_within(wrapper.__dict__.get("_modules", {}).get("_orig_mod")):
                    self.compiled, self._wrappers = True, (*self._wrappers, weakref.ref(wrapper))

    def follow(self, layout: Layout) -> None:
        self.layout = layout
        self.compiled |= any(is_a(module, "OptimizedModule") for _, module in layout.modules.values())

    def is_compiled(self) -> bool:
        if not self.compiled:
            modules = self.layout.modules.values()
            self.compiled = any(one._compiled_call_impl is not None for _, one in modules)
        return self.compiled

    def after_compiling(self) -> None:
        """`module.compile()` shows nowhere else, and a hook that stayed would have it compiled again."""
        if self.is_compiled():
            FORWARD.remove(self._note)

    def compiled_wholes(self) -> list[nn.Module]:
        """The outermost compiled modules that are more than a block: they hold a watched model's parameters."""
        roots = [set(map(id, root.parameters())) for root in self.roots.values()]
        wrappers = [one for reference in self._wrappers if (one := reference()) is not None]
        known = {id(one): one for one in (*wrappers, *(one for _, one in self.layout.modules.values()))}
        found = [
            one
            for one in known.values()
            if is_compiled(one) and any(map(set(map(id, one.parameters())).issuperset, filter(None, roots)))
        ]
        inner = {id(child) for one in found for child in one.modules() if child is not one}
        return [one for one in found if id(one) not in inner]

    def attach(self) -> None:
        """Any thread may call this."""
        if not self.attached:
            self.is_compiled()
        with lock:
            if not self.compiled and not self._closed:
                self.attached = True
                NEW_CHILD.add(self._on_new_child)
                FORWARD.add(self._note)

    def detach(self) -> None:
        self.listener = None
        if self.attached:
            with lock:
                FORWARD.remove(self._note)
                NEW_CHILD.remove(self._on_new_child)
                self.attached = False

    def close(self) -> None:
        """Detach for good, though the worker may be about to attach."""
        with lock:
            self._closed = True
            self.detach()

    @property
    def roots(self) -> Mapping[str, nn.Module]:
        return self.layout.roots

    def any_root_training(self) -> bool:
        return any(root.training for root in self.layout.roots.values())

    @no_compile
    def _note(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        known = self.layout.modules.get(id(module))
        if known is not None and (threading.get_ident() == self.thread or on_autograd_thread()):
            if module.training and torch.is_grad_enabled():
                self.last_training_call = time.monotonic()
            else:
                self.last_other_call = time.monotonic()
            if (listener := self.listener) is not None:
                listener(known[0], module, inputs, output)

    @no_compile
    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """`torch.compile(model)` shows here. So does a strict export, which also begins with a wrapper."""
        if name == "_orig_mod" and not is_exporting() and self._is_within(child):
            alive = (one for one in self._wrappers if one() is not None)
            self.compiled, self._wrappers = True, (*alive, weakref.ref(parent))
            FORWARD.remove(self._note)
        if type(parent).__module__.startswith("torch._dynamo"):  # the compiler may have just been imported
            FORWARD.settle(allowed=False if is_exporting() else None)

    def _is_within(self, module: nn.Module | None) -> bool:
        return module is not None and any(id(one) in self.layout.modules for one in module.modules())
