"""The FLOPs of compiled code, from the products in its backward graph.

Each product of the forward pass leaves one there for each factor that needs a gradient, all of one size. What the
graph works out again takes no gradient, and so does not count.
"""

import re
from collections import Counter
from math import prod
from typing import Any

import torch
from torch import fx

from gradlens_otel.torch_access.saved.insides import Unreadable
from gradlens_otel.torch_access.saved.kinds import CONVOLUTION, FUSED, PRODUCT, kinds_of, products_of
from gradlens_otel.torch_access.saved.program import ProgramPass, arguments_of, is_torchs_own, name_of

_OTHER_PRODUCTS = re.compile(
    r"mm$|mv$|dot$|^convolution|attention|rnn|lstm(?!_cell)|linear$|linalg_(?!vector)|fft|dist"
)

Macs = Counter[tuple[torch.dtype, str]]  # by type and kind of operation


def compiled_macs(node: Any) -> Macs:
    """Of forward and backward."""
    run = ProgramPass(node)
    if (hidden := run.program.notes.get("hidden")) is None:
        hidden = run.program.notes["hidden"] = _hidden(run)
    if hidden:
        raise Unreadable("unknown_operation", f"the cost of {hidden} cannot be read")
    macs: Macs = Counter()
    sides: dict[tuple[fx.Node, torch.dtype], Counter[bool]] = {}
    for product, (source, of_left) in products_of(run).items():
        left, right = (run.form(arguments_of(product)[name]) for name in ("self", "mat2"))
        sides.setdefault((source, left.dtype), Counter())[of_left] += left.numel() * right.shape[-1]
    for (_, dtype), both in sides.items():
        macs[dtype, "Mm"] += both.total() + max(both.values())
    for one, kind in kinds_of(run).items():
        if kind == CONVOLUTION:
            given = arguments_of(one)
            result, source, weight = (run.form(given[name]) for name in ("grad_output", "input", "weight"))
            each = (source if given["transposed"] else result).numel() * prod(weight.shape[1:])
            macs[weight.dtype, "Conv"] += each * (1 + sum(given["output_mask"][:2]))
        elif kind == FUSED:
            query, key, value = (run.form(arguments_of(one)[name]) for name in ("query", "key", "value"))
            scores = prod(query.shape[:-1]) * key.shape[-2]
            macs[query.dtype, "Attention"] += 3 * scores * (query.shape[-1] + value.shape[-1])
    return macs


def _hidden(run: ProgramPass) -> str:
    """The name of an operation that may hold products, and has no formula."""
    for node, kind in kinds_of(run).items():
        known = kind in (PRODUCT, CONVOLUTION, FUSED)
        if not known and (not is_torchs_own(node) or _OTHER_PRODUCTS.search(name_of(node))):
            return name_of(node)
    return ""
