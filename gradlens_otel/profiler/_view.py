"""What to show: from the arguments, else the `profile` table of the settings, else the defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from gradlens_otel.bounds import shown
from gradlens_otel.config import known, load_settings, suggestion
from gradlens_otel.profiler._records import ROOT, Layer, ProfileError

COLUMNS = tuple(one.name for one in fields(Layer))
_GROUPS = {
    "all": COLUMNS,
    "sizes": ("name", "type", "tensors", "parameters", "trainable_parameters"),
    "compute": ("name", "type", "calls", "inputs", "outputs", "macs", "flops", "training_flops", "uncounted"),
    "memory": ("name", *(name for name in COLUMNS if name.endswith("_bytes"))),
    "time": ("name", "type", "latency", "latency_spread", "throughput"),
}
_NEEDS: dict[str, tuple[Any, str]] = {
    "columns": (str | list | tuple, "a list of columns"),
    "exclude": (str | list | tuple, "a list of columns"),
    "rename": (Mapping, "a table of old and new names"),
    "sort": (str, "a column, with - before it for the largest first"),
    "depth": (int, "a whole number of at least 0"),
    "units": (bool, "true or false"),
    "fold": (bool, "true or false"),
}


@dataclass(frozen=True)
class View:
    columns: str | Sequence[str] | None = None
    exclude: str | Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    sort: str | None = None
    depth: int | None = None
    units: bool = True
    fold: bool = True


def view(**given: Any) -> View:
    chosen = {}
    for source, options in (("The profile settings: ", load_settings({}).profile), ("", given)):
        for name, value in options.items():
            known(name, _NEEDS, f"{source}there is no option", ProfileError)
            kind, need = _NEEDS[name]
            if value is None:
                continue
            if not isinstance(value, kind) or (kind is int and (isinstance(value, bool) or value < 0)):
                raise ProfileError(f"{source}{name} must be {need}, not {shown(value)}.")
            chosen[name] = value
    return View(**chosen)


def column_names(given: str | Sequence[str], columns: Sequence[str]) -> list[str]:
    """Checks names, and spells out groups."""
    names: list[str] = []
    for name in given.replace(",", " ").split() if isinstance(given, str) else map(str, given):
        known(name, [*columns, *_GROUPS], "There is no column", ProfileError)
        names += [name] if name in columns else _GROUPS[name]
    return list(dict.fromkeys(names))


def part(layers: Sequence[Layer], name: str | None, depth: int | None) -> list[Layer]:
    """A layer and those in it, down to `depth` levels below it."""
    top = next((layer for layer in layers if layer.name == (name or ROOT)), None)
    if top is None:
        hint = suggestion(str(name), [layer.name for layer in layers])
        hint = hint if len(hint) < 300 else "The tree lists them."
        raise ProfileError(f"There is no layer {name!r}. {hint}")
    inside = (one for one in layers if one is top or not top.depth or one.name.startswith(f"{top.name}."))
    return [layer for layer in inside if depth is None or layer.depth - top.depth <= depth]
