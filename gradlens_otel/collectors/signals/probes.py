"""What is measured only on request: deep statistics, and the blame for a near-zero gradient."""

import threading
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn

from gradlens_otel.collectors.copier import HostCopier
from gradlens_otel.collectors.hooks.forward import ForwardHook
from gradlens_otel.collectors.hooks.internals import is_capturing, is_transformed, unobserved
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.collectors.model.scaler import ScalerFinder
from gradlens_otel.collectors.signals.blame import Blame, BlameSample
from gradlens_otel.collectors.signals.deep import Deep, DeepSample, Statistic, choose
from gradlens_otel.guard import Health

EVERY = 100  # steps between deep samples, unless a setting says otherwise


class Probed(NamedTuple):
    deep: DeepSample | None
    blame: BlameSample | None


class Probes:
    """While `wanted` is false, nothing here is called."""

    def __init__(
        self, main_hook: ForwardHook, copier: HostCopier, scaler: ScalerFinder, health: Health
    ) -> None:
        self.wanted = False
        self.every = EVERY
        self._main_hook, self._copier, self._scaler, self._health = main_hook, copier, scaler, health
        self._hook: ForwardHook | None = None
        self._deep: Deep | None = None
        self._deep_now = False
        self._blame: Blame | None = None
        self._asked: deque[str] = deque(maxlen=16)
        self._wait = 0  # steps until the next deep sample

    def choose(self, layout: Layout, patterns: str) -> Deep:
        self._deep = self._deep or Deep(self._copier, self._scaler, self._health)
        self._deep.layers, self.wanted = choose(layout, patterns), True
        return self._deep

    def add_statistic(self, layout: Layout, kind: str, statistic: Statistic) -> None:
        deep = self._deep or self.choose(layout, "*")
        deep.statistics[kind].append(statistic)
        self._wait = 0

    def ask(self, layer: str) -> None:
        """Take a layer's gradient apart on the next step that begins. Any thread may call this."""
        self._asked.append(layer)
        self.wanted = True

    def prepare(self, layout: Layout, thread: int) -> None:
        """Make ready for the coming step."""
        if threading.get_ident() != thread:
            return
        self._deep_now |= self._deep is not None and self._wait <= 0
        if self._asked and self._blame is None:
            layers = [self._asked.popleft() for _ in range(len(self._asked))]
            self._blame = Blame(list(dict.fromkeys(layers)), self._copier, self._health.guard("deep"))
        if self._deep_now or self._blame is not None:
            hook = self._hook = self._hook or ForwardHook(layout, self._main_hook.thread)
            hook.follow(layout)
            hook.compiled |= self._main_hook.compiled
            hook.attach()
            hook.listener = self._on_forward

    @unobserved
    def after_backward(self, layout: Layout) -> None:
        if self._deep_now and self._deep is not None and not is_capturing():
            self._health.guard("deep")(self._deep.after_backward, layout)

    @unobserved
    def finish(self, layout: Layout) -> Probed | None:
        """End a step, and prepare the next."""
        if (self._deep_now or self._blame is not None) and is_capturing():
            return None
        deep = blame = None
        self._wait -= 1
        try:
            if self._deep_now and self._deep is not None:
                deep, self._wait = self._health.guard("deep")(self._deep.finish), self.every - 1
            if self._blame is not None:
                blame = self._health.guard("deep")(self._blame.finish)
        finally:
            self.stop()
        self.wanted = self._deep is not None
        self.prepare(layout, threading.get_ident())
        self.wanted = self.wanted or self._blame is not None or bool(self._asked)
        return Probed(deep, blame) if deep or blame else None

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.detach()
        for probe in (self._deep, self._blame):
            if probe is not None:
                probe.discard()
        self._deep_now, self._blame = False, None

    def fall_silent(self) -> None:
        if self._hook is not None:
            self._hook.listener = None

    def _on_forward(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not torch.is_grad_enabled() or is_transformed() or is_capturing():
            return
        for probe in (self._deep if self._deep_now else None, self._blame):
            if probe is not None:
                self._health.guard("deep")(unobserved(probe.observe), layer, module, inputs, output)
