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
from gradlens_otel.collectors.signals.routers import RouterReader, may_route
from gradlens_otel.collectors.signals.saved_attention import ATTENTIONS, KERNELS, read_attention, scores_of
from gradlens_otel.collectors.signals.saved_layers import SavedLayers
from gradlens_otel.guard import Status
from gradlens_otel.records import Floats, Layers, Sample
from gradlens_otel.torch_access.hooks.functions import FunctionWatch
from gradlens_otel.torch_access.hooks.internals import compiler_has_run
from gradlens_otel.torch_access.model.layout import Layout
from gradlens_otel.torch_access.saved.insides import Unreadable
from gradlens_otel.torch_access.saved.kinds import CHOICE, SOFTMAX
from gradlens_otel.torch_access.saved.operations import Operation

# Steps between two samples: as a rule, while the logits climb, and while they soar.
ATTENTION_GAP, CLIMBING_GAP, SOARING_GAP = 100, 10, 3
_CLIMB_STEPS = 300  # over which a climb is measured, since logits pause and scatter on their way up
ROUTER_GAP, CROWDED_GAP = 35, 5  # the same for routers: as a rule, and once they are crowded
_SEARCHES, _SEARCH_EVERY = 2, 16  # rounds, for a model in which nothing was found
_HIDDEN = ("hidden", "the model's kernel hides its logits, or changes them in a way that cannot be followed")
_LEAST_TOKENS = 4  # for each expert; with fewer, chance alone looks like a collapse


class AttentionSample(NamedTuple):
    ticket: int
    layers: list[str]
    attention: list[Floats]  # pairs of the largest logit and the entropy
    loads: dict[str, tuple[int, Floats]]
    status: Status  # only the values tell whether saved queries and keys gave the model's own logits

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
                # Where each token takes k experts, one cannot pass 1/k. So the k busiest count together.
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
        self.status.available()
        if any(np.isposinf(one).any() for one in self.attention):
            _say_absent(self.status, *_HIDDEN, some=any(figures.values()))


def _say_absent(status: Status, reason: str, why: str, some: bool) -> None:
    if some:
        status.say_once("some", f"some layers have no attention figures, since {why}.", logging.INFO)
    else:
        status.unavailable(reason, f"attention and router figures are absent, since {why}.", logging.INFO)


class AttentionAndRouters(Signal):
    """It follows the functions that an eager model calls. That would make compiled code compile again, so there it
    reads what was saved for backward."""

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
        self._why_not: tuple[str, str] | None = None  # a reason and its words, if something was not read
        self._followed = False  # what the readers hold is from the watch
        self._graph_failed = False  # what was saved has not been enough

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
        else:
            self._steps, events.saved = round.steps, self._read_saved
            # Some compiled code is guarded on the watch's hooks, so beside any they are the second choice.
            self._graph_failed = self._graph_failed or bool(self._guard.status.reason)
            possible = not (self._hook.is_compiled() or self._watch.gave_up)
            self._followed = possible and (self._graph_failed or not compiler_has_run())
            if self._followed:
                self._watch.attach()

    def finish(self, layout: Layout) -> Sequence[Pending]:
        self._watch.detach()
        self._attention.reduce()
        layers = [layer for some, _ in self._attention.figures for layer in some]
        attention = [self._copier.fetch(one.flatten()) for _, one in self._attention.figures]
        counted = self._routers.loads.items()
        loads = {layer: (k, self._copier.fetch(counts.float())) for layer, (k, counts) in counted}
        status, why_not = self._guard.status, self._why_not
        seen = AttentionSample(self._copier.sent, layers, attention, loads, status)
        self.discard()
        if not (attention or loads):
            self._empty += 1
            if why_not:
                _say_absent(status, *why_not, some=False)
            return []
        if why_not and why_not is not _HIDDEN:
            self._graph_failed = True
            _say_absent(status, *why_not, some=True)
        self._empty, self._last = 0, None if self._fixed else seen
        return [seen]

    def discard(self) -> None:
        self._watch.detach()
        self._attention.reset()
        self._routers.reset()
        self._why_not = None

    def _read_saved(self, saved: SavedLayers) -> None:
        if self._followed and (self._watch.gave_up or not self._watch.saw_pass):
            self._followed = False
            self.discard()  # what it saw of the pass is in the graph too
        if not self._followed:
            named = [one for _, one in saved.layout.modules.values() if "Attention" in type(one).__name__]
            self._why_not = saved.graph.unread or self._why_not or (_HIDDEN if named else None)
        for operation in saved.graph.operations(*(KERNELS if self._followed else (*ATTENTIONS, CHOICE))):
            try:
                self._read(saved, operation)
            except Unreadable as error:
                self._why_not = (error.reason, str(error))

    def _read(self, saved: SavedLayers, operation: Operation) -> None:
        if operation.kind == CHOICE:
            if (found := saved.choice(operation)) and may_route(found.k, found.experts):
                self._routers.count(*found, operation.value("index"))
            return
        scores = scores_of(operation) if operation.kind == SOFTMAX else None
        if operation.kind == SOFTMAX and scores is None:
            return
        layer = saved.attender(*(scores[:2] if scores else [operation]))
        if layer is not None and self._attention.wants(layer):
            read_attention(self._attention, layer, operation, scores)

    def _on_module(self, module: nn.Module | None) -> None:
        if "Attention" in type(module).__name__:
            self._why_not = self._why_not or _HIDDEN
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
