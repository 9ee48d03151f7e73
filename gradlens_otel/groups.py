"""The fixed rule that keeps a deep model's per-layer series near a thousand."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gradlens_otel.records import Floats

MOST_GROUPS = 128

_INDEXED = re.compile(r"((?:.*?\.)??)(\d+)((?:\.[^.]+)?)(?:\..*)?")  # blocks. 7 .mlp .down


def group_layers(layers: Sequence[str], most: int = MOST_GROUPS) -> dict[str, str]:
    """Each layer's group, which is the layer itself unless there are too many.

    Names are first cut one level below their block. Then blocks are joined in twos, fours and so on.
    """
    if len(layers) <= most:
        return {layer: layer for layer in layers}
    parsed = {layer: match.groups() for layer in layers if (match := _INDEXED.fullmatch(layer))}
    highest = max((int(index) for _, index, _ in parsed.values()), default=0)
    for power in range(highest.bit_length() + 1):
        groups = {layer: layer for layer in layers} | _join_blocks(parsed, 1 << power)
        if len(set(groups.values())) <= most:
            return groups
    size = -(-len(layers) // most)  # names with no pattern are joined by their order
    runs = (layers[start : start + size] for start in range(0, len(layers), size))
    return {layer: f"{run[0]}..{run[-1]}" if len(run) > 1 else layer for run in runs for layer in run}


def _join_blocks(parsed: dict[str, tuple[str, ...]], width: int) -> dict[str, str]:
    members: defaultdict[tuple[str, int, str], dict[str, int]] = defaultdict(dict)
    for layer, (prefix, index, part) in parsed.items():
        members[prefix, int(index) // width, part][layer] = int(index)
    groups: dict[str, str] = {}
    for (prefix, _, part), indices in members.items():
        low, high = min(indices.values()), max(indices.values())
        span = str(low) if low == high else f"{low}-{high}"
        groups |= {layer: f"{prefix}{span}{part}" if len(indices) > 1 else layer for layer in indices}
    return groups


def join_values(values: Floats, how: str) -> Floats:
    """One value for several layers, which are along the first axis. `how` is a field's `joined`."""
    with np.errstate(all="ignore"):
        joined: Floats = {"norm": np.hypot, "max": np.maximum, "min": np.minimum}[how].reduce(values, axis=0)
    return joined
