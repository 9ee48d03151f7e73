"""Why a layer's gradient is near zero.

A weight's gradient is a sum of terms: upstream gradient, times the activation's slope, times input. Each of
the three, and the sum itself, shrinks it by some factor, and the blame is each factor's share of the logarithm.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradlens_otel.collectors.signals.base import CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.collectors.signals.chunked import measurable, unit_axis, wide_norm
from gradlens_otel.records import Sample
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.hooks.taps import Taps, carrier_of
from gradlens_otel.torch_access.model.layout import Layout

_NEAR_ZERO = 0.02  # the factors' product, above which there is nothing to blame
_FLOOR = 1e-30
_RECTIFIERS = ("Relu", "LeakyRelu", "Threshold", "Hardtanh", "Clamp")
_SMOOTH = ("Gelu", "Silu", "Mish", "Elu", "Celu", "Softplus", "Hardswish")
_SATURATING = ("Sigmoid", "Tanh", "Hardsigmoid")
_IN_PLACE = "torch::autograd::CopySlices"  # on a view
_ACTIVATIONS = (*_RECTIFIERS, *_SMOOTH, *_SATURATING, _IN_PLACE)
_MIXING = ("Addmm", "Mm", "Bmm", "Convolution", "AddB", "Linear", "Scaled")
_LOOK_BACK, _LOOK_AHEAD = 8, 8  # autograd nodes; module calls


class BlameSample(NamedTuple):
    layers: list[str]
    entries: list[tuple[str, str, float]]  # what was measured, in which layer, and a factor for it
    values: Gathered

    def write(self, sample: Sample) -> None:
        norms: dict[str, dict[str, float]] = {}
        for (what, layer, factor), value in zip(self.entries, self.values.values().tolist(), strict=True):
            norms.setdefault(what, {})[layer] = value * factor
        sample.blames = [{"layer": one, "step": sample.step} | _split(one, norms) for one in self.layers]


def _split(layer: str, norms: dict[str, dict[str, float]]) -> dict[str, Any]:
    def refusal(why: str) -> dict[str, Any]:
        return {"shares": None, "why_not": why}

    own = {what: values[layer] for what, values in norms.items() if layer in values}
    if "input" not in own:
        need = "a linear or convolution layer, called in eager mode"
        return refusal(f"could not be taken apart: that needs {need}")
    if "output" not in own:
        return refusal("is absent: no gradient reaches its output")
    if not all(map(math.isfinite, own.values())):
        return refusal("was not finite")
    usual_input = min(1.0, max(value for value in norms["input"].values() if math.isfinite(value))) or 1.0
    upstream = own.get("entering", own["output"])
    largest = max(upstream, *(value for value in norms["output"].values() if math.isfinite(value)))
    independent = own["output"] * own["input"]  # what the terms would add up to, if they were unrelated
    factors = {
        "zero_inputs": own["input"] / usual_input,
        "closed_activation": own["leaving"] / upstream if upstream and "leaving" in own else 1.0,
        "upstream_gradient": upstream / largest if largest else 0.0,
        "cancellation": own["weight"] / independent if independent and "weight" in own else 1.0,
    }
    losses = {name: -math.log(min(1.0, max(factor, _FLOOR))) for name, factor in factors.items()}
    if (total := sum(losses.values())) < -math.log(_NEAR_ZERO):
        return refusal("was not near zero")
    return {"shares": {name: abs(loss) / total for name, loss in losses.items()}}


class Blame(Signal):
    """Watches one step, on request. Every linear and convolution layer is measured, since they set what is usual."""

    name, budgeted = "blame", False

    def __init__(self, context: CollectorContext) -> None:
        self.layers: list[str] = []
        self._copier, self._asked = context.copier, context.requests.probes
        self._taps = Taps(context.health.guard(self.name))
        self._norms: dict[tuple[str, str], tuple[Tensor, float]] = {}
        self._seeking: dict[str, tuple[object, int]] = {}  # a layer's autograd node, and calls left to look

    def start(self, round: Round, events: Events) -> None:
        self.layers = list(dict.fromkeys(self._asked.popleft() for _ in range(len(self._asked))))
        events.forward = self._observe if self.layers else None

    def _observe(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        fed, out = measurable(inputs), measurable(output)
        if out is None:
            return
        for sought, (node, left) in list(self._seeking.items()):
            path = _path(out.grad_fn, node, _LOOK_BACK) or []
            gate = next((one for one in path if one.name().startswith(_ACTIVATIONS + _MIXING)), None)
            self._seeking[sought] = (node, left - 1)
            if gate is not None or left <= 1:
                del self._seeking[sought]
            if gate is not None and gate.name().startswith(_ACTIVATIONS):
                self._follow_gate(sought, gate)
        if fed is None or unit_axis(module, fed) is None or ("input", layer) in self._norms:
            return
        self._note("input", layer, fed, fed.numel() ** -0.5)
        self._taps.on_gradient(out, lambda gradient: self._note("output", layer, gradient))
        if layer in self.layers:
            self._seeking[layer] = (carrier_of(out).grad_fn, _LOOK_AHEAD)
            weight = module._parameters.get("weight")
            if weight is not None and measurable(weight.data) is not None:
                factor = (weight.numel() / out.size(unit_axis(module, out) or 0)) ** -0.5  # of the fan-in
                self._taps.on_gradient(weight, lambda gradient: self._note("weight", layer, gradient, factor))

    def finish(self, layout: Layout) -> Sequence[Pending]:
        entries = [(what, layer, factor) for (what, layer), (_, factor) in self._norms.items()]
        norms = [norm for norm, _ in self._norms.values()]
        self.discard()
        return [BlameSample(self.layers, entries, self._copier.gather(norms))]

    def discard(self) -> None:
        self._taps.remove()
        self._norms, self._seeking = {}, {}

    def _follow_gate(self, layer: str, gate: object) -> None:
        def note(entering: Tensor, leaving: Tensor) -> None:
            self._note("entering", layer, entering)
            self._note("leaving", layer, leaving)

        self._taps.on_node(gate, note)

    def _note(self, what: str, layer: str, tensor: Tensor, factor: float = 1.0) -> None:
        if (what, layer) not in self._norms and measurable(tensor) is not None:
            self._norms[what, layer] = (wide_norm(tensor), factor)


def _path(node: Any, target: object, depth: int) -> list[Any] | None:
    """The autograd nodes from just after `target` up to `node`, in the order of the forward pass."""
    if node is None or depth < 0:
        return None
    if node is target:
        return []
    for earlier, _ in node.next_functions[:3]:
        if (path := _path(earlier, target, depth - 1)) is not None:
            return [*path, node]
    return None
