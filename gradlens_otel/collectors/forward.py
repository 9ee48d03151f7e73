"""One global forward hook, present only while something needs it.

A hook on a module would travel with `deepcopy` and break `torch.save`. A global one, filtered by id, does not.
"""

import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from gradlens_otel.collectors.internals import untraced
from gradlens_otel.collectors.layout import Layout, is_a
from gradlens_otel.collectors.scaler import instances

Listener = Callable[[str, nn.Module, tuple[Any, ...], Any], None]

# Every compiled module in the process warns of any global hook, even one that ignores it, as ours does.
_QUIET = (
    "ignore",
    re.compile(r"Using `torch.compile\(module\)` when there are global"),
    UserWarning,
    None,
    0,
)


class ForwardHook:
    """Tells `listener` of each watched module's call, and notes the time of the last."""

    def __init__(self, layout: Layout) -> None:
        self.listener: Listener | None = None
        self.last_call = 0.0
        self.compiled = False  # once true, no hook is attached: it would cost a graph, and see nothing
        self._layout = layout
        self._attached = False
        # Compiled code is guarded on the hooks' keys, so a new key each time would recompile each time.
        self._key = -id(self)
        note = self._note

        def hook(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if not torch.compiler.is_compiling():
                note(module, inputs, output)

        self._hook = hook
        self.follow(layout)
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            for wrapper in instances(frames.OptimizedModule):
                self._on_new_child(
                    wrapper, "_orig_mod", wrapper.__dict__.get("_modules", {}).get("_orig_mod")
                )

    def follow(self, layout: Layout) -> None:
        self._layout = layout
        self.compiled |= any(is_a(module, "OptimizedModule") for _, module in layout.modules.values())

    def attach(self) -> None:
        if self._attached or self.compiled:
            return
        if any(module._compiled_call_impl is not None for _, module in self._layout.modules.values()):
            self.compiled = True
            return
        self._attached = True
        warnings.filters.insert(0, _QUIET)  # type: ignore[attr-defined]
        torch_modules._global_forward_hooks[self._key] = self._hook
        torch_modules._global_module_registration_hooks[self._key] = self._on_new_child

    def detach(self) -> None:
        self.listener = None
        if self._attached:
            self._attached = False
            torch_modules._global_forward_hooks.pop(self._key, None)
            torch_modules._global_module_registration_hooks.pop(self._key, None)
            if _QUIET in warnings.filters:
                warnings.filters.remove(_QUIET)  # type: ignore[attr-defined]

    @property
    def roots(self) -> Mapping[str, nn.Module]:
        return self._layout.roots

    def any_root_training(self) -> bool:
        return any(root.training for root in self._layout.roots.values())

    @untraced
    def _note(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        known = self._layout.modules.get(id(module))
        if known is not None:
            self.last_call = time.monotonic()
            if self.listener is not None:
                self.listener(known[0], module, inputs, output)

    def _on_new_child(self, _: nn.Module, name: str, child: nn.Module | None) -> None:
        """`torch.compile(model)` shows here, in time to leave before the first compilation."""
        if (
            name == "_orig_mod"
            and child is not None
            and any(id(m) in self._layout.modules for m in child.modules())
        ):
            self.compiled = True
            torch_modules._global_forward_hooks.pop(self._key, None)
