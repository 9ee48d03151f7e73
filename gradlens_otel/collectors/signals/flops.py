"""Counts a step's FLOPs now and then, by reading the autograd graph that the step builds anyway.

Running the model again, even on the meta device, would repeat whatever its Python code does. A dispatch mode on
the live step would change gradients and drop compiled graphs.
"""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradlens_otel.collectors.signals.base import CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.collectors.signals.compiled_flops import compiled_macs
from gradlens_otel.collectors.signals.node_flops import Formula, formula_of
from gradlens_otel.collectors.signals.saved_layers import SavedLayers
from gradlens_otel.records import FlopCount, Sample
from gradlens_otel.tensors import tensors_in
from gradlens_otel.torch_access.hooks.internals import (
    allows_tf32,
    compiler_has_run,
    current_backward,
    never_compiled_alone,
    no_grad_no_modes,
    uses_compiled_autograd,
)
from gradlens_otel.torch_access.model.layout import Layout
from gradlens_otel.torch_access.saved.insides import Unreadable, is_compiled

FIRST_COUNTS = 3
BUDGET = 0.0005  # share of the training time


class _Counted(NamedTuple):
    counted: FlopCount

    def write(self, sample: Sample) -> None:
        sample.flops = self.counted


class _Cost(NamedTuple):
    precision: str
    macs: int
    hidden: tuple[str, str] | None = None  # the reason why they are not known, and its words


class FlopCounter(Signal):
    """A product counts once the backward pass reaches it, so evaluation and discarded passes do not."""

    name, budgeted = "mfu", False

    def __init__(self, context: CollectorContext) -> None:
        settings = context.settings
        given = settings.flops_per_token or settings.flops_per_sample or settings.flops_per_step
        self._wanted = not (given and (settings.peak_flops or settings.precision))
        self._guard, self._hook = context.health.guard(self.name), context.tracker.hook
        self._counts = 0
        self._shapeless = False
        self._began = self._cost_before = 0.0

    def start(self, round: Round, events: Events) -> None:
        """Count the coming step, if it is fully sampled and the last count is paid for."""
        paid_for = self._guard.seconds - self._cost_before <= BUDGET * (time.monotonic() - self._began)
        if round.full and self._wanted and (self._counts < FIRST_COUNTS or paid_for):
            self._began, self._cost_before = time.monotonic(), self._guard.seconds
            events.calls = self._observe
            # Before the first step, it is not known whether a compiled function holds the model.
            events.saved = self._observe_saved if not round.steps or compiler_has_run() else None
            self._start()

    def finish(self, layout: Layout) -> Sequence[Pending]:
        count = self._count(layout) if self._hook.unbroken else None
        return [] if count is None else [_Counted(count)]

    def _observe(self, layer: str, module: nn.Module, output: Any) -> None:
        if current_backward() != -1:
            return
        nodes = [node for tensor in tensors_in(output) if (node := tensor.grad_fn) is not None]
        recording = torch.is_grad_enabled()
        if not nodes and _multiplies(module):
            self._unrecorded.setdefault(layer, module.training or recording)
        if any(module is root for root in self._hook.roots.values()):
            if recording:
                self._missed.update(self._unrecorded)
            self._unrecorded.clear()  # a whole pass without gradients is evaluation
        self._follow(nodes)

    def _observe_saved(self, saved: SavedLayers) -> None:
        """No hook shows where a compiled model ends, so all that lies behind the loss is counted."""
        if self._hook.compiled and not uses_compiled_autograd():
            self._follow(list(saved.graph.nodes))
        if self._hook.compiled or True in saved.compiled_uses():
            self._untrained.append(saved.untrained())

    def _follow(self, nodes: list[Any]) -> None:
        while nodes:
            node = nodes.pop()
            if (edges := node.next_functions) and (number := node._sequence_nr()) not in self._seen:
                self._seen.add(number)
                nodes += [earlier for earlier, _ in edges if earlier is not None]
                if is_compiled(node):
                    self._await_compiled(node)
                elif (formula := formula_of(node.__class__)) is not None:
                    self._await(node, formula)

    def _count(self, layout: Layout) -> FlopCount | None:
        """None if no backward pass came through the model in this step."""
        reached = [one for some in self._reached.values() for one in some]
        unseen = self._hook.compiled and uses_compiled_autograd()
        if self._guard.errors > self._errors_before:
            return FlopCount(None, None, "not_counted", "counting failed")
        if self._shapeless:
            self._wanted, stored = False, _stored_precision(layout.parameters)
            return FlopCount(None, stored, "old_torch", "this torch's autograd graph shows no shapes")
        if not reached and not unseen:
            return None
        self._counts += 1
        shares: Counter[str] = Counter()
        for one in reached:
            shares[one.precision] += one.macs
        most = shares.most_common(1)[0][0] if shares.total() else _stored_precision(layout.parameters)
        missed = [*self._missed, *(layer for layer, training in self._unrecorded.items() if training)]
        if unseen:
            return FlopCount(None, most, "compiled", "compiled autograd hides the backward pass")
        if hidden := [one.hidden for one in reached if one.hidden]:
            return FlopCount(None, most, *hidden[0])
        if self._untrained and all(self._untrained):
            why = f"{self._untrained[0]} gets no gradient, and compiled code does not show whether it runs"
            return FlopCount(None, most, "outside_autograd", why)
        if missed:
            return FlopCount(None, most, "outside_autograd", f"{missed[0]} runs without gradients")
        return FlopCount(2 * shares.total(), most)

    def _start(self) -> None:
        self._errors_before = self._guard.errors
        self._seen: set[int] = set()
        self._reached: dict[int, list[_Cost]] = {}
        self._untrained: list[str | None] = []  # for each backward pass of a compiled model
        self._unrecorded: dict[str, bool] = {}  # layers that left no node, and whether they were training
        self._missed: dict[str, bool] = {}

    def _await(self, node: Any, formula: Formula) -> None:
        if not all(hasattr(one, "_input_metadata") for one, _ in ((node, 0), *node.next_functions) if one):
            self._shapeless = True  # torch 2.4
            return
        shapes = [earlier and earlier._input_metadata[place].shape for earlier, place in node.next_functions]
        result, name = node._input_metadata[0], type(node).__name__
        macs = formula(node, shapes, result.shape)
        hidden = ("unknown_operation", f"the cost of {name} cannot be read") if macs is None else None
        self._on_arrival(node, [_Cost(_precision(result.dtype, name), macs or 0, hidden)])

    @no_grad_no_modes
    def _await_compiled(self, node: Any) -> None:
        try:
            costs = [_Cost(_precision(*what), macs) for what, macs in compiled_macs(node).items()]
        except Unreadable as error:
            costs = [_Cost("", 0, (error.reason, str(error)))]
        self._on_arrival(node, costs)

    def _on_arrival(self, node: Any, costs: list[_Cost]) -> None:
        node.register_prehook(_Arrival(self._reached, node._sequence_nr(), costs).note)


class _Arrival(NamedTuple):
    """It lives on a node, so it holds none."""

    reached: dict[int, Any]
    number: int
    entry: object

    @never_compiled_alone
    def note(self, _: object) -> None:
        if not torch.compiler.is_dynamo_compiling():  # by compiled autograd, which leaves the step uncounted
            self.reached[self.number] = self.entry


def _multiplies(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    return any(one is not None and one.dim() > 1 for one in module._parameters.values())


def _precision(dtype: torch.dtype, operation: str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name != "float32":
        return name
    cudnn: Any = torch.backends.cudnn
    part = "conv" if operation.startswith("Conv") else "rnn" if "Rnn" in operation else None
    flags = getattr(cudnn, part, cudnn) if part else torch.backends.cuda.matmul
    return "tf32" if allows_tf32(flags) else name


def _stored_precision(parameters: list[Tensor]) -> str | None:
    """Weights in float32 say nothing, since autocast may be on."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
    dtype = sizes.most_common(1)[0][0] if sizes else None
    return _precision(dtype, "") if dtype in (torch.float16, torch.bfloat16) else None
