"""The signal of attention and routers. Their trouble comes within tens of steps, so it keeps a pace of its own."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from gradlens_otel import catalog
from gradlens_otel.collectors.signals.attention import AttentionReader
from gradlens_otel.collectors.signals.base import CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.collectors.signals.routers import RouterReader
from gradlens_otel.records import Floats, Layers, Sample
from gradlens_otel.torch_access.hooks.functions import FunctionWatch
from gradlens_otel.torch_access.hooks.internals import compiler_has_run
from gradlens_otel.torch_access.model.layout import Layout

# Steps between two samples.
ATTENTION_GAP, CLIMBING_GAP, SOARING_GAP = 100, 10, 3
_CLIMB_STEPS = 300  # over which a climb is measured, since logits pause and scatter on their way up
ROUTER_GAP, CROWDED_GAP = 35, 5
_SEARCHES, _SEARCH_EVERY = 2, 16  # rounds, for a model in which nothing was found
_LEAST_TOKENS = 4  # for each expert; with fewer, chance alone looks like a collapse


class AttentionSample(NamedTuple):
    ticket: int
    layers: list[str]
    attention: list[Floats]  # pairs of the largest logit and the entropy
    loads: dict[str, tuple[int, Floats]]

    def figures(self) -> dict[catalog.Field, dict[str, float]]:
        logits: dict[str, float] = {}
        entropies: dict[str, list[float]] = {}
        pairs = np.concatenate([np.empty(0), *self.attention]).reshape(-1, 2).tolist()
        for layer, (logit, entropy) in zip(self.layers, pairs, strict=True):
            if math.isfinite(logit + entropy) and (logit or entropy > 0.999):  # else they were shifted unseen
                logits[layer] = max(logit, logits.get(layer, logit))
                entropies.setdefault(layer, []).append(entropy)
        busiest, concentration = {}, {}
        for layer, (k, counts) in self.loads.items():
            shares, even = np.sort(counts)[::-1] / counts.sum(), k / len(counts)
            busiest[layer] = float(shares[0])
            if counts.sum() >= _LEAST_TOKENS * len(counts):
                concentration[layer] = max(0.0, float(shares[:k].sum() - even) / (1 - even))
        means = {layer: sum(some) / len(some) for layer, some in entropies.items()}
        return {
            catalog.LAYER_ATTENTION_LOGIT: logits,
            catalog.LAYER_ATTENTION_ENTROPY: means,
            catalog.LAYER_EXPERT_LOAD: busiest,
            catalog.LAYER_EXPERT_CONCENTRATION: concentration,
        }

    def write(self, sample: Sample) -> None:
        figures = self.figures()
        sample.layers |= {field.series: Layers.of(values) for field, values in figures.items() if values}


class AttentionAndRouters(Signal):
    """It leaves a process that compiles alone, since a probed pass would make new graphs."""

    name = "attention"

    def __init__(self, context: CollectorContext) -> None:
        self._copier, self._hook = context.copier, context.tracker.hook
        self._guard = context.health.guard(self.name)
        self._fixed = context.settings.activations_every is not None
        self._attention, self._routers = AttentionReader(), RouterReader()
        handlers = [self._attention.handlers, self._routers.handlers]
        self._watch = FunctionWatch(context.tracker.hook, self._guard, handlers, self._on_module)
        self._steps = self._empty = self._close_looks = 0
        self._last: AttentionSample | None = None
        self._logits: deque[tuple[int, float]] = deque(maxlen=_CLIMB_STEPS // 2)
        self._round_due = self._own_due = math.inf
        self._opaque = False

    def start(self, round: Round, events: Events) -> None:
        """A round is followed a step later, so that no one step makes all the launches."""
        if self._last is not None:
            self._copier.land()
            self._own_due = round.steps + 2
            if self._last.ticket <= self._copier.landed:
                self._own_due, self._last = self._steps + self._gap(self._last), None
        now = round.steps >= self._round_due or (round.steps >= self._own_due and self._last is None)
        if now:
            self._round_due = self._own_due = math.inf
        if round.full:
            self._round_due = round.steps + 1
        self.due = min(self._round_due, self._own_due)
        if not now:
            return
        if self._empty >= _SEARCHES and self._empty % _SEARCH_EVERY:
            self._empty += 1
        elif self._hook.is_compiled() or compiler_has_run():
            message = "attention and router figures are absent, since looking would compile the code again."
            self._guard.status.unavailable("compiled", message, logging.INFO)
        else:
            self._steps, events.wanted = round.steps, True
            self._watch.attach()

    def finish(self, layout: Layout) -> Sequence[Pending]:
        self._watch.detach()
        self._attention.reduce()
        layers = [layer for some, _ in self._attention.figures for layer in some]
        attention = [self._copier.fetch(one.flatten()) for _, one in self._attention.figures]
        counted = self._routers.loads.items()
        loads = {layer: (k, self._copier.fetch(counts.float())) for layer, (k, counts) in counted}
        seen = AttentionSample(self._copier.sent, layers, attention, loads)
        self.discard()
        if not (attention or loads):
            self._empty += 1
            if self._opaque:
                message = "attention figures are absent, since the model's kernel hides its logits."
                self._guard.status.unavailable("hidden", message, logging.INFO)
            return []
        self._guard.status.available()
        self._empty, self._last = 0, None if self._fixed else seen
        return [seen]

    def discard(self) -> None:
        self._watch.detach()
        self._attention.reset()
        self._routers.reset()

    def _on_module(self, module: nn.Module | None) -> None:
        self._opaque = self._opaque or "Attention" in type(module).__name__
        self._guard(self._routers.on_module, module)

    def _gap(self, seen: AttentionSample) -> int:
        figures, gap = seen.figures(), ROUTER_GAP if seen.loads else ATTENTION_GAP
        if logits := figures[catalog.LAYER_ATTENTION_LOGIT]:
            self._logits.append((self._steps, largest := max(logits.values())))
            earlier = [logit for step, logit in self._logits if step <= self._steps - _CLIMB_STEPS]
            before = earlier[-1] if earlier else self._logits[0][1]
            if largest > max(15.0, 1.3 * before):
                gap = SOARING_GAP if largest > max(32.0, 2 * before) else CLIMBING_GAP
        crowded = max(figures[catalog.LAYER_EXPERT_CONCENTRATION].values(), default=0) > 0.6
        self._close_looks = self._close_looks + 1 if crowded else 0
        return min(gap, CROWDED_GAP) if 0 < self._close_looks <= 20 else gap
