"""The result of `profile`."""

import html
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradlens_otel.profiler._display import Table, tree_rows
from gradlens_otel.profiler._records import Layer, Timing, Tip
from gradlens_otel.profiler._units import cell
from gradlens_otel.profiler._view import View, part, view

_SUMMARY = {
    "Parameters": {"parameters": "in all", "trainable_parameters": "trainable"},
    "Forward": {"macs": "MACs", "flops": "FLOPs"},
    "Training step": {"training_macs": "MACs", "training_flops": "FLOPs"},
    "Memory": {
        "parameter_bytes": "parameters",
        "buffer_bytes": "buffers",
        "activation_bytes": "saved for backward",
        "gradient_bytes": "gradients",
        "optimizer_bytes": "optimizer",
        "training_bytes": "in all",
    },
    "Inference": {"latency": "median", "latency_spread": "spread", "throughput": "samples"},
}


@dataclass(frozen=True, repr=False)
class Profile:
    """A model's costs on one batch. `layers[0]` is the whole model, and `profile[name]` is any layer."""

    layers: tuple[Layer, ...]
    tips: tuple[Tip, ...]
    notes: tuple[str, ...]  # why a figure is absent, or what limits it
    device: str
    samples: int | None  # the first input's first dimension
    tokens: int | None  # the first input's elements, if they are integers
    training_latency: Timing | None  # forward and backward

    @property
    def parameters(self) -> int:
        return self.layers[0].parameters

    @property
    def trainable_parameters(self) -> int:
        return self.layers[0].trainable_parameters

    @property
    def macs(self) -> int:
        """Of one forward pass over the whole batch: matrix products, convolutions and attention."""
        return self.layers[0].macs

    @property
    def flops(self) -> int:
        return self.layers[0].flops

    @property
    def training_macs(self) -> int | None:
        """Of forward and backward, without what checkpointing or a fused kernel works out again."""
        return self.layers[0].training_macs

    @property
    def training_flops(self) -> int | None:
        return self.layers[0].training_flops

    @property
    def training_flops_per_sample(self) -> float | None:
        return self.training_flops / self.samples if self.training_flops and self.samples else None

    @property
    def training_flops_per_token(self) -> float | None:
        return self.training_flops / self.tokens if self.training_flops and self.tokens else None

    @property
    def uncounted(self) -> tuple[str, ...]:
        """Operations that ran and have no formula. The counts lack them."""
        return self.layers[0].uncounted

    def __getitem__(self, name: str) -> Layer:
        return part(self.layers, name, 0)[0]

    def table(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        add: Mapping[str, Callable[[Layer], Any]] | None = None,
        sort: str | None = None,
        layer: str | None = None,
        depth: int | None = None,
        units: bool | None = None,
    ) -> Table:
        """A row a layer. Columns are `Layer`'s fields or the groups sizes, compute, memory, time and all."""
        chosen = view(columns=columns, exclude=exclude, rename=rename, sort=sort, depth=depth, units=units)
        return Table(part(self.layers, layer, chosen.depth), chosen, add or {})

    def tree(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        layer: str | None = None,
        depth: int | None = None,
        units: bool | None = None,
        fold: bool | None = None,
    ) -> Table:
        """The layers as they nest, with repeated blocks shown once."""
        chosen = view(columns=columns, depth=depth, units=units, fold=fold)
        rows = tree_rows(self.layers, part(self.layers, layer, chosen.depth), chosen)
        return Table(rows, replace(chosen, sort=None), {})

    def summary(self, *, units: bool | None = None) -> str:
        """The totals, what they lack, and the tips."""
        whole, scaled = vars(self.layers[0]), view(units=units).units
        lines = {"Input": f"{cell('inputs', whole['inputs'], scaled)} on {self.device}"}
        for title, figures in _SUMMARY.items():
            known = (name for name in figures if whole[name] is not None)
            lines[title] = ", ".join(f"{cell(name, whole[name], scaled)} {figures[name]}" for name in known)
        if self.training_latency is not None:
            median, spread = (cell("latency", seconds, scaled) for seconds in self.training_latency)
            lines["Training step"] += f", {median} median, {spread} spread"
        if self.uncounted:
            lines["Not counted"] = f"{', '.join(self.uncounted)}. The column uncounted says where."
        labelled = [*lines.items(), *(("Note", note) for note in self.notes)]
        labelled += [("Tip", str(tip)) for tip in self.tips]
        return "\n".join(f"{title:14}{text}" for title, text in labelled if text)

    def to_dict(self) -> dict[str, Any]:
        """Everything, in a form fit for JSON. The whole model's figures are at the top."""
        timing = self.training_latency
        return vars(self.layers[0]) | {
            "device": self.device,
            "samples": self.samples,
            "tokens": self.tokens,
            "training_latency": timing and timing._asdict(),
            "notes": list(self.notes),
            "tips": [tip._asdict() for tip in self.tips],
            "layers": [dict(vars(layer)) for layer in self.layers],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` as JSON, or every column of every layer as CSV or XLSX."""
        if Path(path).suffix.lower() == ".json":
            Path(path).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
        else:
            Table(self.layers, View("all"), {}).save(path)

    def __repr__(self) -> str:
        return f"{self.tree()}\n\n{self.summary()}"

    def _repr_html_(self) -> str:
        return f"{self.tree()._repr_html_()}<pre>{html.escape(self.summary())}</pre>"
