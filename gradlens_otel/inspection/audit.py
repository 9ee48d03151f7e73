"""`audit_dead_units`: which units never fire over a whole data set."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradlens_otel.collectors.signals.chunked import measurable, nonzero, unit_axis
from gradlens_otel.records import Floats
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_FORWARD
from gradlens_otel.torch_access.hooks.internals import eagerly, without_fast_path
from gradlens_otel.torch_access.model.layout import Layout, roots_of

_FAINT = 0.01  # of the mean over a layer's units, below which a smooth activation's unit counts as dead


@dataclass(frozen=True, eq=False)
class Units:
    """The units that feed one layer."""

    rows: int  # samples times positions
    dead: tuple[int, ...]
    firing_rates: Floats  # for each unit, the share of rows in which it was not zero
    position_rates: Floats | None  # the same for each position, if all batches had the same ones

    @property
    def dead_share(self) -> float:
        return len(self.dead) / len(self.firing_rates)

    def __repr__(self) -> str:
        return f"<{len(self.dead)} of {len(self.firing_rates)} units dead, over {self.rows:,} rows>"


def audit_dead_units(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> dict[str, Units]:
    """Run `forward(batch)` over all batches in evaluation mode, and tell of each linear and convolution layer.

    By default a batch is the input, a tuple that begins with it, or a dict of keyword arguments.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"audit_dead_units() needs a torch.nn.Module, not a {type(model).__name__}.")
    layout, tallies = Layout(roots_of(model)), dict[str, _Tally]()

    def note_layer(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """The first layer with parameters takes raw data, whose columns are no units."""
        if (known := layout.modules.get(id(module))) is None:
            return
        fed = measurable(inputs)
        if past_first[0] and fed is not None and (axis := unit_axis(module, fed)) is not None:
            tallies.setdefault(known[0], _Tally()).add(fed, axis)
        past_first[0] |= bool(module._parameters) and module is not model

    past_first, count = [False], 0
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.enter_context(without_fast_path())
        stack.enter_context(eagerly())
        stack.enter_context(torch.no_grad())
        stack.enter_context(BEFORE_FORWARD.listening(note_layer))
        model.eval()
        for batch in batches:
            past_first[0], count = False, count + 1
            forward(batch) if forward else _call(model, batch)
    if not count:
        raise ValueError("audit_dead_units() was given no batches.")
    return {layer: tally.units() for layer, tally in tallies.items()}


def _call(model: nn.Module, batch: Any) -> None:
    device = next((parameter.device for parameter in model.parameters()), None)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, list | tuple) else batch))


class _Tally:
    def __init__(self) -> None:
        self._rows = self._cells = 0
        self._fired: Any = 0
        self._largest: Tensor | None = None
        self._positions: Tensor | None = None

    def add(self, fed: Tensor, axis: int) -> None:
        by_unit = fed.movedim(axis, -1)
        rows = by_unit if by_unit.ndim > 1 else by_unit[None]
        others = list(range(rows.ndim - 1))
        largest = torch.maximum(rows.amax(others), -rows.amin(others)).float()
        self._largest = largest if self._largest is None else torch.maximum(self._largest, largest)
        self._fired = self._fired + nonzero(rows, others).long()
        positions = nonzero(by_unit, (0, -1)).long() if by_unit.ndim > 2 and axis else None
        if self._rows and positions is not None:
            same = self._positions is not None and self._positions.shape == positions.shape
            positions = positions + self._positions if same and self._positions is not None else None
        self._positions, self._rows = positions, self._rows + rows.numel() // rows.size(-1)
        self._cells += by_unit.size(0) * by_unit.size(-1)

    def units(self) -> Units:
        assert self._largest is not None
        fired, largest = self._fired.cpu(), self._largest.cpu()
        # GELU and SiLU never give an exact zero, so there a unit is dead if it always stays faint.
        smooth = fired.sum() > 0.9 * self._rows * torch.count_nonzero(fired)
        dead = (fired == 0) | (smooth & (largest < _FAINT * largest.nanmean()))
        positions = None if self._positions is None else self._positions.cpu().numpy() / self._cells
        places = tuple(dead.nonzero().flatten().tolist())
        return Units(self._rows, places, fired.numpy() / self._rows, positions)
