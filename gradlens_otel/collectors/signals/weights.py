"""Weight norms, and the real change that one step makes to a fixed sample of coordinates."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradlens_otel import catalog
from gradlens_otel.collectors.finite_check import FiniteCheck, check_weights, is_plain
from gradlens_otel.collectors.gradients.norms import Norms, flat
from gradlens_otel.collectors.signals.base import ZEROS, CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.collectors.signals.schedule import next_agreed
from gradlens_otel.collectors.signals.statistics import coprime_stride
from gradlens_otel.loop.engines.base import Engine
from gradlens_otel.loop.engines.pieces import Sharding
from gradlens_otel.records import Floats, Layers, Origin, Sample
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.hooks.internals import has_peers, is_capturing
from gradlens_otel.torch_access.model.layout import LayerNames, Layout, is_whole

# The copy takes at most this much, and this share of the model on top. Smaller models are copied whole.
_COPY_BYTES = 24 << 20
_COPY_SHARE = 0.005
_TOGETHER = 1 << 20  # elements that share a copy, and its calls


class WeightNorms(NamedTuple):
    names: LayerNames
    positions: list[int]  # of the parameters that could be read
    trainable: list[bool]
    norms: Gathered
    unread: list[int] | None = None  # positions; only for pieces, which are no figure until they are added up

    def terms(self) -> dict[str, Floats]:
        squares = self.squares()
        squares[self.unread or []] = np.nan
        return {} if self.unread is None else {"weight": squares}

    def squares(self) -> Floats:
        squares = np.zeros(len(self.names.parameters))
        squares[self.positions] = np.square(self.norms.values())
        return squares

    def write(self, sample: Sample) -> None:
        if self.unread is None:
            norms = np.sqrt(self.names.by_layer(self.squares()))
            sample.layers[catalog.LAYER_WEIGHT_NORM.series] = _layers(self.names, self.positions, norms)

    def first_nonfinite(self, source: str = "weight") -> Origin | None:
        """Frozen parameters are left out: some hold infinite masks on purpose."""
        bad = np.flatnonzero(~np.isfinite(self.norms.values()) & np.array(self.trainable, bool))
        layers, owners = self.names.layers, self.names.owners
        return Origin("weight", layers[owners[self.positions[bad[0]]]]) if len(bad) else None


class WeightChange(NamedTuple):
    before: WeightNorms
    changes: list[tuple[list[int], list[float], Gathered]]  # positions, 1 / share sampled, the sample's norm

    @property
    def names(self) -> LayerNames:
        return self.before.names

    def terms(self) -> dict[str, Floats]:
        _, change, weight = self._squares()
        return {} if self.before.unread is None else {"change": change, "changed": weight}

    def write(self, sample: Sample) -> None:
        if self.before.unread is None:
            names, (positions, change, weight) = self.names, self._squares()
            ratios = np.sqrt(names.by_layer(change) / names.by_layer(weight))
            known = [position for position in positions if np.isfinite(ratios[names.owners[position]])]
            sample.layers[catalog.LAYER_UPDATE_RATIO.series] = _layers(names, known, ratios)

    def _squares(self) -> tuple[list[int], Floats, Floats]:
        change, weight = np.zeros((2, len(self.names.parameters)))
        positions = [position for group, _, _ in self.changes for position in group]
        for group, factors, norms in self.changes:
            change[group] = np.square(norms.values()) * factors
        weight[positions] = self.before.squares()[positions]
        return positions, change, weight


def _layers(names: LayerNames, positions: list[int], values: Floats) -> Layers:
    places = np.unique(names.owners[positions])
    return Layers(tuple(names.layers[place] for place in places), values[places])


class _HeldWeight(NamedTuple):
    position: int
    parameter: Tensor
    stride: int
    form: object


class Weights(Signal):
    """It copies before the update, and compares after each optimizer's step. An update that is written by hand
    lies somewhere between this backward and the next. Shards are sampled on steps that all ranks agree on."""

    name = "weights"

    def __init__(self, context: CollectorContext) -> None:
        self._copier, self._optimizers = context.copier, context.tracker.optimizers
        self._norms = Norms(context.copier)
        self._found: list[Pending] = []
        self._measure = self._logged = False
        self._every = context.settings.activations_every
        self._steps = 0
        self._agreed: float = 0  # the next such count of steps
        self.discard()

    def start(self, round: Round, events: Events) -> None:
        self._measure, self._steps = round.has(ZEROS), round.steps  # that turn has the most room
        if self._measure or self._change is not None or (has_peers() and round.steps >= self._agreed):
            events.engine, events.optimizer = self._after_backward, self._compare

    def finish(self, layout: Layout) -> Sequence[Pending]:
        self._logged = True
        if self._change is not None and self._stepped:
            self._complete(layout)
        found, self._found = self._found, []
        return found

    def discard(self) -> None:
        self._change: WeightChange | None = None
        self._stepped = False  # an optimizer has, even if this rank holds nothing of what it trains
        self._copies: list[tuple[list[_HeldWeight], Tensor]] = []
        self._waiting: set[int] = set()  # positions

    def _after_backward(self, layout: Layout, engine: Engine, sharding: Sharding, passes: int) -> None:
        if self._change is not None and self._logged and not self._optimizers.trained(layout).any():
            self._complete(layout)
        if not sharding.ranks:
            measure, self._agreed = self._measure, math.inf
        elif measure := self._steps >= self._agreed or self._agreed == math.inf:
            self._agreed = next_agreed(self._steps, self._every)
        if not measure:
            return
        self._measure = False
        doubt = sharding.unknown_reason
        given = [one if is_whole(one) else None for one in layout.parameters] if doubt else engine.weights()
        pieces = {i: one for i, one in enumerate(given) if one is not None and is_plain(one)}
        others = ((i, one) for i, one in enumerate(given) if i not in pieces)
        unread = [i for i, one in others if one is None or is_lazy(one) or one.numel()]
        trainable = [layout.parameters[position].requires_grad for position in pieces]
        norms = self._norms(list(pieces.values()))
        before = WeightNorms(layout.names, list(pieces), trainable, norms, unread if sharding.ranks else None)
        statistics: FiniteCheck | None = check_weights(layout, self._copier, ())
        self._found += [before] if statistics is None else [before, statistics]
        if self._change is None or not self._stepped:
            self._hold({i: one for i, one in pieces.items() if layout.parameters[i].requires_grad}, before)

    def _hold(self, trainable: dict[int, Tensor], before: WeightNorms) -> None:
        self.discard()
        limit = _bytes_for_each([parameter.nbytes for parameter in trainable.values()])
        held = [_HeldWeight(i, one, _stride(one, limit), form_of(one)) for i, one in trainable.items()]
        self._copies = [(group, torch.cat(list(map(_sample, group)))) for group in _groups(held)]
        self._change, self._waiting, self._logged = WeightChange(before, []), set(trainable), False

    def _compare(self, mask: NDArray[np.bool_]) -> None:
        if self._change is None or len(mask) != len(self._change.before.names.parameters):
            return
        if is_capturing():
            return self.discard()
        updated = self._waiting.intersection(np.flatnonzero(mask).tolist())
        self._waiting -= updated
        compared, changes = [], []
        for group, copy in self._copies:
            chosen = [i for i, one in enumerate(group) if one.position in updated]
            if chosen and False not in [one.form == form_of(one.parameter) for one in group]:
                now = list(map(_sample, group))
                pieces = copy.split([len(one) for one in now])
                if len(chosen) == len(group):
                    copy.sub_(now[0] if len(now) == 1 else torch.cat(now))
                else:
                    torch._foreach_sub_([pieces[i] for i in chosen], [now[i] for i in chosen])
                compared += [group[i] for i in chosen]
                changes += [pieces[i] for i in chosen]
        self._stepped |= bool(compared) or self._change.before.unread is not None
        if compared:
            factors = [one.parameter.numel() / changes[i].numel() for i, one in enumerate(compared)]
            positions = [one.position for one in compared]
            self._change.changes.append((positions, factors, Norms(self._copier)(changes)))

    def _complete(self, layout: Layout) -> None:
        """An optimizer that has not stepped says nothing of its parameters."""
        self._compare(~self._optimizers.trained(layout))
        self._found += [] if self._change is None else [self._change]
        self.discard()

    @property
    def due(self) -> float:  # type: ignore[override]
        return 0 if self._change is not None else self._agreed or math.inf


def form_of(parameter: Tensor) -> object:
    """Once this has changed, a copy from before no longer lines up with the parameter."""
    return parameter.shape, parameter.stride(), parameter.dtype, parameter.device


def _groups(held: list[_HeldWeight]) -> Iterator[list[_HeldWeight]]:
    """Those whose samples `cat` can join."""
    alike: defaultdict[object, list[_HeldWeight]] = defaultdict(list)
    for one in held:
        rows = one.parameter.shape[1:] if one.stride == 1 else ()
        alike[one.parameter.dtype, one.parameter.device, rows].append(one)
    for some in alike.values():
        start = size = 0
        for end, one in enumerate(some, 1):
            size += one.parameter.numel() // one.stride
            if size >= _TOGETHER or end == len(some):
                yield some[start:end]
                start, size = end, 0


def _bytes_for_each(sizes: list[int]) -> float:
    """The largest size to which tensors can be cut so that all fit the budget."""
    budget = _COPY_BYTES + _COPY_SHARE * sum(sizes)
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > budget:
            return budget / (len(sizes) - done)
        budget -= size
    return math.inf


def _stride(parameter: Tensor, limit: float) -> int:
    least = max(1, math.ceil(parameter.nbytes / limit), math.ceil(parameter.numel() / _TOGETHER / 2))
    return coprime_stride(least, parameter.numel())


def _sample(held: _HeldWeight) -> Tensor:
    parameter, stride = held.parameter, held.stride
    if stride == 1:
        return parameter if parameter.ndim else parameter[None]
    if parameter.is_contiguous():  # in one operation
        return parameter.as_strided([-(-parameter.numel() // stride)], [stride])
    return flat(parameter)[::stride]
