"""Tables and trees, for the terminal, for notebooks and for files."""

import html
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from gradlens_otel.history.export import write_rows
from gradlens_otel.profiler._records import Layer, ProfileError
from gradlens_otel.profiler._units import cell, is_number
from gradlens_otel.profiler._view import COLUMNS, View, column_names

FORMATS = (".csv", ".json", ".xlsx")
_USUAL = ("name", "type", "outputs", "parameters", "macs", "training_flops")
# Blocks fold if they agree in these and in the columns that are shown, other than names and times.
_ALIKE = ("type", "details", "tensors", "calls", "outputs", "macs")
_UNIQUE = ("name", "same_as", "latency", "latency_spread", "throughput")


class Table:
    """`print` it, show it in a notebook or `save` it. `rows` has the plain values, by heading."""

    def __init__(
        self, layers: Sequence[Layer], view: View, add: Mapping[str, Callable[[Layer], Any]]
    ) -> None:
        known = [*COLUMNS, *add]
        usual = [*_USUAL, *(["latency"] if layers[0].latency is not None else [])]
        excluded = column_names(view.exclude, known)
        chosen = column_names(view.columns or usual, known)
        self._columns = [name for name in dict.fromkeys([*chosen, *add]) if name not in excluded]
        column_names(list(view.rename), known)
        self._headings = [str(view.rename.get(name, name)) for name in self._columns]
        if not self._headings or len(set(self._headings)) < len(self._headings):
            raise ProfileError(f"A table needs columns, each with its own name, not {self._headings}.")
        rows = [vars(layer) | {name: figure(layer) for name, figure in add.items()} for layer in layers]
        if view.sort:
            key = column_names([view.sort.removeprefix("-")], known)[0]
            present = [row for row in rows if row[key] is not None]
            present.sort(key=lambda row: row[key], reverse=view.sort.startswith("-"))
            rows = present + [row for row in rows if row[key] is None]
        self.rows = [dict(zip(self._headings, map(row.get, self._columns), strict=True)) for row in rows]
        self._units = view.units

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write CSV, JSON or XLSX, by the suffix. Files always hold plain numbers."""
        suffix = Path(path).suffix.lower()
        if suffix not in FORMATS:
            raise ProfileError(f"{path}: the name must end in one of {', '.join(FORMATS)}.")
        if suffix == ".json":
            Path(path).write_text(json.dumps(self.rows, indent=2, default=str) + "\n", encoding="utf-8")
            return
        flat = [
            [one if isinstance(one, int | float | None) else cell("", one, False) for one in row.values()]
            for row in self.rows
        ]
        try:
            write_rows(Path(path), self._headings, flat, "profile")
        except ImportError as error:
            raise ProfileError(str(error)) from None

    def __repr__(self) -> str:
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading, right in zip(self._headings, self._numeric(), strict=True):
            table.add_column(Text(heading), justify="right" if right else "left", no_wrap=True)
        for row in self._cells():
            table.add_row(*map(Text, row))
        # As wide as it needs: a figure that is cut short is a wrong figure.
        console = Console(file=(text := io.StringIO()), width=10_000, color_system=None, force_jupyter=False)
        console.print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        styles = [f"text-align:{'right' if right else 'left'};white-space:pre" for right in self._numeric()]

        def line(tag: str, texts: Sequence[str]) -> str:
            pairs = zip(styles, map(html.escape, texts), strict=True)
            return (
                "<tr>" + "".join(f'<{tag} style="{style}">{text}</{tag}>' for style, text in pairs) + "</tr>"
            )

        body = "".join(line("td", row) for row in self._cells())
        head = line("th", self._headings)
        return f'<table style="font-family:monospace"><thead>{head}</thead><tbody>{body}</tbody></table>'

    def _cells(self) -> Iterator[list[str]]:
        for row in self.rows:
            pairs = zip(self._columns, row.values(), strict=True)
            yield [cell(name, value, self._units) for name, value in pairs]

    def _numeric(self) -> list[bool]:
        return [any(is_number(row[heading]) for row in self.rows) for heading in self._headings]


def tree_rows(layers: Sequence[Layer], shown: Sequence[Layer], view: View) -> list[Layer]:
    """The `shown` layers with branches drawn before their names. A run of equal blocks is one, with a count."""
    children: dict[str, list[Layer]] = {layer.name: [] for layer in layers}
    for layer in layers[1:]:
        children[layer.name.rpartition(".")[0] or layers[0].name].append(layer)
    columns = column_names(view.columns or _USUAL, COLUMNS)
    compared = [name for name in (*_ALIKE, *columns) if name not in _UNIQUE]
    forms: dict[str, int] = {}  # equal for layers with equal figures, all the way down
    numbers: dict[object, int] = {}
    for layer in reversed(layers):
        own = (layer.same_as is None, *(getattr(layer, name) for name in compared))
        inner = tuple((one.name.rpartition(".")[2], forms[one.name]) for one in children[layer.name])
        forms[layer.name] = numbers.setdefault((own, inner), len(numbers))
    visible = {layer.name for layer in shown}

    def rows(layer: Layer, label: str, indent: str) -> Iterator[Layer]:
        yield replace(layer, name=label + (f" (same as {layer.same_as})" if layer.same_as else ""))
        below = [] if layer.same_as and not layer.macs else children[layer.name]
        branches = list(_folded([one for one in below if one.name in visible], forms, view.fold))
        for place, (child, text) in enumerate(branches, 1):
            branch, under = ("└─", "   ") if place == len(branches) else ("├─", "│  ")
            yield from rows(child, f"{indent}{branch} {text}", indent + under)

    return list(rows(shown[0], shown[0].name, ""))


def _folded(siblings: list[Layer], forms: Mapping[str, int], fold: bool) -> Iterator[tuple[Layer, str]]:
    """Numbered siblings fold, also as a repeated sequence such as Linear, ReLU, Linear, ReLU."""
    names = [layer.name.rpartition(".")[2] for layer in siblings]
    keys = [(re.sub(r"\d+$", "", name), forms[one.name]) for name, one in zip(names, siblings, strict=True)]
    start = 0
    while start < len(siblings):
        length, times = 1, 1
        for size in range(1, 9 if fold else 1):
            blocks = (keys[at : at + size] for at in range(start, len(keys), size))
            repeats = sum(1 for _ in next(groupby(blocks))[1])
            if repeats > 1 and size * repeats > length * times:
                length, times = size, repeats
        for at in range(start, start + length):
            last = names[at + length * (times - 1)]
            span = f"{names[at]}-{last}" if length == 1 else f"{names[at]}, …, {last}"
            yield siblings[at], names[at] if times == 1 else f"{span} ({times}x, each)"
        start += length * times
