"""Puts a pipeline's model together again from the names that its stages hold."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.bounds import digest
from gradlens_otel.collectors.gradients.reading import Selection
from gradlens_otel.loop.engines.pieces import Sharding
from gradlens_otel.records import Pipelined, Sample
from gradlens_otel.torch_access.model.layout import ROOT, LayerNames


def manifest_of(selection: Selection, sharding: Sharding) -> tuple[str, bytes]:
    """What this rank's numbers stand for, and a name for that. Another stage's parameter is left out."""
    names, stage = selection.names, sharding.stage
    assert stage is not None
    assert sharding.shares is not None
    owners, trainable = names.owners.tolist(), selection.trainable.tolist()
    rows = zip(names.parameters, owners, trainable, sharding.shares, strict=True)
    manifest = {
        "layers": {layer: stage.later.get(layer, stage.index) for layer in names.measured},
        "parameters": [
            [name, names.layers[owner], trained] if share else None for name, owner, trained, share in rows
        ],
    }
    text = json.dumps(manifest)
    return digest(text, 16), text.encode()


class Stages:
    """The whole model in the order of its stages. If two use one name, all names begin with their stage."""

    def __init__(self, manifests: Mapping[str, bytes], own: str, leads: bool) -> None:
        parsed: dict[str, Any] = {key: json.loads(text) for key, text in sorted(manifests.items())}
        owning = [{row[1] for row in one["parameters"] if row} for one in parsed.values()]
        prefixed = sum(map(len, owning)) > len(set().union(*owning))

        def named(name: str, stage: int) -> str:
            return f"stage{stage}.{name}".removesuffix(f".{ROOT}") if prefixed else name

        rows: list[Any] = sorted(
            (one["layers"][row[1]], key, position, *row)
            for key, one in parsed.items()
            for position, row in enumerate(one["parameters"])
            if row
        )
        layers: dict[str, int] = {}
        owners = [layers.setdefault(named(layer, stage), len(layers)) for stage, _, _, _, layer, _ in rows]
        staged = [pair for one in parsed.values() for pair in one["layers"].items()]
        measured = sorted(staged, key=lambda pair: pair[1])
        self.names = LayerNames(
            tuple(named(name, stage) for stage, _, _, name, _, _ in rows),
            tuple(layers),
            np.array(owners, np.intp),
            tuple(dict.fromkeys(named(*pair) for pair in measured)),
        )
        self.trainable = np.array([row[-1] for row in rows], bool)
        # For each manifest: the positions that count, and their places in the whole model.
        self.places: dict[str, NDArray[np.intp]] = {}
        for key in parsed:
            pairs = [(row[2], place) for place, row in enumerate(rows) if row[1] == key]
            self.places[key] = np.array(pairs, np.intp).reshape(-1, 2).T
        self._renamed = {layer: named(layer, stage) for layer, stage in parsed[own]["layers"].items()}
        self._pipelined = Pipelined(self.names.measured, leads)

    def write(self, sample: Sample) -> None:
        """Give what this rank measured in its own layers the names that those have in the whole."""
        sample.pipelined, renamed = self._pipelined, self._renamed
        for series, layers in sample.layers.items():
            names = tuple(renamed.get(one, one) for one in layers.names)
            sample.layers[series] = layers._replace(names=names)
        if (origin := sample.origin) is not None:
            sample.origin = origin._replace(layer=renamed.get(origin.layer, origin.layer))
