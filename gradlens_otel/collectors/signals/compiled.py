"""Activations of compiled code, taken from outside it, so that nothing is compiled again and no graph breaks."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from gradlens_otel.collectors.signals.activations import Activations
from gradlens_otel.collectors.signals.base import CollectorContext, Events, Pending, Round
from gradlens_otel.collectors.signals.chunked import measurable
from gradlens_otel.tensors import map_tensors
from gradlens_otel.torch_access.hooks.global_hooks import FORWARD
from gradlens_otel.torch_access.hooks.internals import (
    current_backward,
    eagerly,
    has_peers,
    is_capturing,
    is_transformed,
    never_compiled_alone,
    no_compile,
    no_grad_no_modes,
    on_autograd_thread,
    world_size,
)
from gradlens_otel.torch_access.model.layout import Layout, is_a, is_compiled, is_whole

_MOST_CALLS = 64  # of one block in one step
_CALL = "_compiled_call_impl"  # what torch calls in place of a module, if that is set


class _Tap:
    """Stands in a module's `_CALL` for one step. A copy of the module, or a file, gets nothing of it."""

    def __init__(
        self, module: nn.Module, before: Callable[..., None] | None, after: Callable[..., None] | None
    ) -> None:
        self._module, self._before, self._after = module, before, after
        self._own = vars(module).get(_CALL)
        vars(module)[_CALL] = self

    @never_compiled_alone
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._before is not None and not is_dynamo_compiling():
            self._before(args, kwargs)
        output = (self._own or self._module._call_impl)(*args, **kwargs)
        if self._after is not None and not is_dynamo_compiling():
            self._after(output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def remove(self) -> None:
        """Another monitor's tap may lie over this one, which then only passes calls on."""
        self._before = self._after = None
        attributes = vars(self._module)
        while isinstance(top := attributes.get(_CALL), _Tap) and top._before is top._after is None:
            attributes[_CALL] = top._own
        if attributes.get(_CALL, self) is None:
            del attributes[_CALL]


class CompiledActivations(Activations):
    """Gives each compiled block's output. With `eager_activations`, a model that is compiled whole is run once
    more on sampled steps, as it is written, and then gives every layer's."""

    def __init__(self, context: CollectorContext) -> None:
        self._guard = context.health.guard(self.name)
        self._may_run_again = context.settings.eager_activations
        self._taps: list[_Tap] = []
        super().__init__(context)

    def start(self, round: Round, events: Events) -> None:
        hook = self._hook
        if not round.full or not hook.is_compiled():
            return
        if not (wholes := hook.compiled_wholes()):
            seen: set[int] = set()
            blocks = [block for root in hook.roots.values() for block in _outermost(root, seen)]
            watched = [one for one in blocks if id(one) in hook.layout.modules]
            self._taps = [
                _Tap(one, None, self._output_of(hook.layout.modules.path_of(one))) for one in watched
            ]
        elif self._may_run_again and self._is_alone(hook.layout):
            self._taps = [_Tap(one, self._rerun_of(one), None) for one in wholes]
        hook.tapped = events.wanted = bool(self._taps)

    def finish(self, layout: Layout) -> Sequence[Pending]:
        if self._entries and self._guard.status.reason == "compiled":
            self._guard.status.available()
        return super().finish(layout)

    def discard(self) -> None:
        super().discard()
        while self._taps:
            self._taps.pop().remove()

    def _is_training(self) -> bool:
        ours = threading.get_ident() == self._hook.thread or on_autograd_thread()
        return ours and torch.is_grad_enabled() and not is_transformed() and not is_capturing()

    def _output_of(self, layer: str) -> Callable[[Any], None]:
        calls = iter(range(_MOST_CALLS))

        def measure(outputs: Any) -> None:
            wanted = self._is_training() and next(calls, None) is not None
            if wanted and (output := measurable(outputs)) is not None:
                no_grad_no_modes(self._add_output)(layer, output)

        return no_compile(lambda outputs: self._guard(measure, outputs))

    def _rerun_of(self, module: nn.Module) -> Callable[..., None]:
        calls = iter(range(1))

        def rerun(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._is_training() and current_backward() == -1 and next(calls, None) is not None:
                no_grad_no_modes(self._rerun)(module, args, kwargs)

        return no_compile(lambda args, kwargs: self._guard(rerun, args, kwargs))

    def _rerun(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """On copies of the inputs, the buffers and the random state, so that training goes on as it would have."""
        while is_a(module, "OptimizedModule", "DistributedDataParallel"):  # whose forward has a collective
            module = next(module.children())
        modules = self._hook.layout.modules

        @no_compile
        def listen(called: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if (known := modules.get(id(called))) is not None:
                self._observe_output(known[0], called, output)

        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        gpus = sorted({one.device.index for one in module.parameters() if one.is_cuda})
        args, kwargs = map_tensors(torch.clone, (args, kwargs))
        # Autocast would keep the casts that are made here, which have no gradient, for the real forward.
        cached = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            with torch.random.fork_rng(gpus), eagerly(), FORWARD.listening(listen):
                torch.func.functional_call(module, buffers, args, kwargs)
        finally:
            torch.set_autocast_cache_enabled(cached)

    def _is_alone(self, layout: Layout) -> bool:
        """Ranks sample different steps, so a second forward that needs the others would hang."""
        parameters = layout.parameters
        split = any(
            hasattr(one, "placements") or hasattr(one, "ds_id") or not is_whole(one) for one in parameters
        )
        synced = any(isinstance(one, nn.SyncBatchNorm) for _, one in layout.modules.values())
        if has_peers() and world_size() > 1 and (split or synced or layout.flat.units):
            message = "eager_activations is off, since this model's forward needs other ranks."
            self._guard.status.say_once("eager", message, logging.WARNING)
            return False
        return True


def _outermost(module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
    if id(module) not in seen:
        seen.add(id(module))
        if is_compiled(module):
            yield module
        else:
            yield from (block for child in module.children() for block in _outermost(child, seen))
