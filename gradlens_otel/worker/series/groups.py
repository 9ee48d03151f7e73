"""The fixed rule that keeps a deep model's per-layer series near a thousand."""

import re
from collections import defaultdict
from collections.abc import Sequence

MOST_GROUPS = 128

_INDEXED = re.compile(r"((?:.*?\.)??)(\d+)((?:\.[^.]+)?)(?:\..*)?")  # blocks. 7 .mlp .down


def group_layers(layers: Sequence[str]) -> dict[str, str]:
    """Each layer's group, which is the layer itself unless there are too many.

    Names are first cut one level below their block. Then blocks are joined in twos, fours and so on.
    """
    if len(layers) <= MOST_GROUPS:
        return {layer: layer for layer in layers}
    parsed = {layer: match.groups() for layer in layers if (match := _INDEXED.fullmatch(layer))}
    highest = max((int(index) for _, index, _ in parsed.values()), default=0)
    for power in range(highest.bit_length() + 1):
        groups = {layer: layer for layer in layers} | _join_blocks(parsed, 1 << power)
        if len(set(groups.values())) <= MOST_GROUPS:
            return groups
    size = -(-len(layers) // MOST_GROUPS)  # names with no pattern are joined by their order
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
