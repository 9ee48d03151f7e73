"""What a rank sends of a step, and what it makes of the total."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradlens_otel import catalog
from gradlens_otel.collectors.gradients.reading import Selection
from gradlens_otel.collectors.signals.weights import WeightChange, WeightNorms
from gradlens_otel.collectors.step import Step
from gradlens_otel.distributed.tree import Terms
from gradlens_otel.records import Floats, Layers, Sample
from gradlens_otel.torch_access.copier import settle
from gradlens_otel.torch_access.model.layout import LayerNames
from gradlens_otel.worker.gradient import Gradient
from gradlens_otel.worker.stages import Stages, manifest_of

_FLAGS = ("absent", "unknown")  # sent only by a rank that has some
_OF_WEIGHTS: tuple[str, ...] = ("weight", "change", "changed")
_BY_PARAMETER = ("gradient", *_OF_WEIGHTS, *_FLAGS)


class WholeWeights(NamedTuple):
    names: LayerNames
    sums: Mapping[str, Floats]

    def write(self, sample: Sample) -> None:
        squares = {name: self.names.by_layer(values) for name, values in self.sums.items()}
        figures = {}
        if "weight" in squares:
            figures[catalog.LAYER_WEIGHT_NORM] = np.sqrt(squares["weight"])
        if "change" in squares:
            figures[catalog.LAYER_UPDATE_RATIO] = np.sqrt(squares["change"] / squares["changed"])
        for field, values in figures.items():
            known = np.flatnonzero(np.isfinite(values))
            sample.layers[field.series] = Layers(tuple(self.names.layers[i] for i in known), values[known])
        sample.summed_over_ranks = True


class Sums:
    """Each term ends in a 1, so that the total tells how many ranks gave it."""

    def __init__(self) -> None:
        self._described: tuple[object, object] = (None, None)
        self._manifest = ("", b"")
        self._stages: Stages | None = None
        self._selection: Selection | None = None

    def terms(self, step: Step, gradient: Gradient, manifests: dict[str, bytes]) -> Terms:
        sharding, selection = gradient.reading.sharding, gradient.selection
        assert sharding.shares is not None
        terms: dict[str, Any] = {"gradient": gradient.squares * sharding.shares}
        for position, piece, _ in sharding.partials:
            if position in gradient.partials:
                terms["gradient"][position] = 0
                terms[f"{position}:{piece}"] = gradient.partials[position] * sharding.shares[position]
        if sharding.unknown:
            terms["gradient"][list(sharding.unknown)] = 0
            terms["unknown"] = np.isin(np.arange(len(sharding.shares)), sharding.unknown)
        shares = sharding.shares if sharding.weight_shares is None else sharding.weight_shares
        for pending in step.sampled:
            if isinstance(pending, WeightNorms | WeightChange) and pending.names is selection.names:
                terms |= {name: values * shares for name, values in pending.terms().items()}
        if sharding.stage is None:
            return {name: np.append(values, 1.0) for name, values in terms.items()}
        if self._described[0] is not selection or self._described[1] is not sharding:
            self._described, self._manifest = (selection, sharding), manifest_of(selection, sharding)
        key, manifests[key] = self._manifest[0], self._manifest[1]
        if (absent := selection.trainable & ~selection.present).any():
            terms["absent"] = absent
        terms = {f"{key}/{name}": np.append(values, 1.0) for name, values in terms.items()}
        if sharding.stage.last and step.loss is not None:
            terms["loss"] = np.array([settle(step.loss), 1.0])
        return terms

    def complete(
        self, step: Step, gradient: Gradient, own: Terms, total: Terms, manifests: Mapping[str, bytes]
    ) -> bool:
        """Make the step and its gradient the whole model's. False if the ranks' stages do not fit together."""
        sharding, selection = gradient.reading.sharding, gradient.selection
        grouped: defaultdict[str, dict[str, Floats]] = defaultdict(dict)
        for name, values in total.items():
            if name != "loss":
                key, _, what = name.rpartition("/")
                grouped[key][what] = values
        each = len(sharding.ranks) / (len(sharding.stage.ranks) if sharding.stage else 1)
        if any(some["gradient"][-1] != each for some in grouped.values()):
            return False
        by_manifest = {key: _by_parameter(some) for key, some in grouped.items()}
        if sharding.stage is None:
            sums, names, present, trainable = by_manifest[""], *selection
        else:
            stages = self._stages
            if stages is None or stages.places.keys() != grouped.keys():
                mine = next(iter(own)).partition("/")[0]
                texts = {key: manifests[key] for key in grouped}
                stages = self._stages = Stages(texts, mine, leads=0 in sharding.stage.ranks)
            sums, names, trainable = _joined(by_manifest, stages), stages.names, stages.trainable
            present = trainable & (sums.get("absent", 0) == 0)
            gradient.reading = replace(gradient.reading, fired=list(range(len(present)))[::-1])
            step.sampled = [*step.sampled, stages]
            if step.loss is None and "loss" in total:
                step.loss = float(total["loss"][0] / total["loss"][1])
        if "unknown" in sums:  # a layer has its norm only if all of its parameters have
            known = names.by_layer(sums["unknown"])[names.owners] == 0
            present, trainable, gradient.lacking = present & known, trainable & known, True
        gradient.selection = self.same(Selection(names, present, trainable))
        gradient.squares, gradient.whole = sums["gradient"], True
        if weights := {name: sums[name] for name in _OF_WEIGHTS if name in sums}:
            step.sampled = [*step.sampled, WholeWeights(names, weights)]
        return True

    def same(self, selection: Selection) -> Selection:
        """Steps with one selection share their arithmetic."""
        last = self._selection
        if last and last.names is selection.names and all(map(np.array_equal, last[1:], selection[1:])):
            return last
        self._selection = selection
        return selection


def _by_parameter(total: Terms) -> dict[str, Floats]:
    """One stage's sums, without those that only some of its ranks gave."""
    senders = total["gradient"][-1]
    sums = {
        name: values[:-1].copy()
        for name, values in total.items()
        if name in _FLAGS or (name in _BY_PARAMETER and values[-1] == senders)
    }
    for name in total.keys() - _BY_PARAMETER:
        sums["gradient"][int(name.partition(":")[0])] += np.square(total[name][:-1]).sum()
    return sums


def _joined(by_manifest: Mapping[str, Terms], stages: Stages) -> dict[str, Floats]:
    size = len(stages.trainable)
    whole: dict[str, Floats] = {}
    for key, sums in by_manifest.items():
        positions, places = stages.places[key]
        for name, values in sums.items():
            if name not in whole:
                whole[name] = np.full(size, 0.0 if name in _FLAGS else np.nan)
            whole[name][places] = values[positions]
    return whole
