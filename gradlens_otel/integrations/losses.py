"""Which of several optimizers each loss is for."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from gradlens_otel.integrations.sums import added, one_value
from gradlens_otel.torch_access.loss_graph import is_surrogate, reaches_a_parameter
from gradlens_otel.torch_access.model.layout import is_whole, local
from gradlens_otel.torch_access.model.optimizers import parameters_of as parameters_of


@dataclass(eq=False)
class OptimizerSlot:
    """What an optimizer trains. One that takes its place for the same parameters has the same slot."""

    name: str
    probe_parameter: "weakref.ref[Tensor]"  # its gradient shows whether a backward pass came this way
    closure: bool = False  # it evaluates one loss many times over
    version: int | None = None  # of that parameter, after the last update; None until there was one
    rewritten: bool = False  # since then, as when weights are loaded or drawn again
    left: tuple[int, int] | None = None  # the `mark` after the last pass

    def gradient(self) -> Tensor | None:
        return None if (probe_parameter := self.probe_parameter()) is None else probe_parameter.grad

    def mark(self) -> tuple[int, int] | None:
        return None if (gradient := self.gradient()) is None else (id(gradient), gradient._version)

    def is_cleared(self) -> bool | Tensor:
        """Whether the gradient that the last pass left has been thrown away."""
        probe_parameter = self.probe_parameter()
        if probe_parameter is None or self.left in (None, self.mark()) or not is_whole(probe_parameter):
            return False
        if (gradient := probe_parameter.grad) is None:
            return True
        return not gradient.is_sparse and local(gradient).numel() > 0 and ~local(gradient).any()

    def present_version(self) -> int:
        return -1 if (probe_parameter := self.probe_parameter()) is None else probe_parameter._version


class Losses:
    """A loss waits for an optimizer whose parameters its backward pass reached, and then bears that one's name."""

    def __init__(self, roots: Mapping[str, nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self.slots: weakref.WeakKeyDictionary[Optimizer, OptimizerSlot] = weakref.WeakKeyDictionary()
        self.all: list[OptimizerSlot] = []
        self.waiting: dict[frozenset[OptimizerSlot], Tensor | None] = {}  # by the slots that were reached
        self._roots = weakref.WeakValueDictionary(roots)
        self._claimed: dict[OptimizerSlot, Tensor] = {}
        self._first: OptimizerSlot | None = None  # to claim a loss
        self._named = False
        # Gradient caching first passes back to detached outputs, and then again through the model.
        self._detached: Tensor | None = None
        self._caching = False
        for optimizer in optimizers:
            self.admit(optimizer)

    def known_slot(self, optimizer: Optimizer) -> OptimizerSlot | None:
        if (slot := self.slots.get(optimizer)) is not None:
            return slot
        held = set(map(id, parameters_of(optimizer)))
        return next((slot for slot in self.all if id(slot.probe_parameter()) in held), None)

    def admit(self, optimizer: Optimizer) -> OptimizerSlot | None:
        """None if it has no parameters."""
        if (slot := self.known_slot(optimizer)) is None and (parameters := parameters_of(optimizer)):
            probe_parameter = next((one for one in reversed(parameters) if one.requires_grad), parameters[-1])
            name = self._name(parameters)
            name += f"_{len(self.all)}" if any(slot.name == name for slot in self.all) else ""
            slot = OptimizerSlot(name, weakref.ref(probe_parameter))
            self.all = [*(one for one in self.all if one.probe_parameter() is not None), slot]
        if slot is not None:
            self.slots[optimizer], slot.closure = slot, isinstance(optimizer, LBFGS)
        return slot

    def backward(self, losses: Sequence[object], graphs: Sequence[Tensor] = ()) -> Callable[[], None]:
        """Call before a backward pass, and what this gives after it."""
        self._drop_cleared()
        value, before = reduce(added, map(one_value, losses), None), []
        for slot in self.all:
            gradient = slot.gradient()
            slot.rewritten |= slot.version not in (None, slot.present_version())
            before.append((slot, gradient, None if gradient is None else gradient._version))

        def after() -> None:
            reached = frozenset(
                slot
                for slot, old, version in before
                if (new := slot.gradient()) is not old or (new is not None and new._version != version)
            )
            if not reached and any(one.grad_fn for one in graphs) and not reaches_a_parameter(graphs):
                self._detached, self._caching = added(self._detached, value), True
                return
            stands_in = self._caching and (value is None or is_surrogate(graphs))
            loss, self._detached = self._detached if stands_in else value, None
            again = any(slot.closure for slot in reached or self.all)
            self.waiting[reached] = loss if again else added(self.waiting.get(reached), loss)
            for slot in reached:
                slot.left = slot.mark()

        return after

    def _drop_cleared(self) -> None:
        """A loss whose gradient was thrown away, as by a guard against NaN, is no part of the next update's."""
        for reached, value in list(self.waiting.items()):
            cleared = [slot.is_cleared() for slot in reached]
            if value is None or not cleared or any(one is False for one in cleared):
                continue
            if unsure := [one.to(value.device) for one in cleared if isinstance(one, Tensor)]:
                self.waiting[reached] = value.masked_fill(torch.stack(unsure).all(), 0)
            else:
                del self.waiting[reached]

    def claim(self, slot: OptimizerSlot) -> None:
        """Call as its optimizer steps. A generator's loss reaches the critic too, so the narrowest are meant."""
        slot.version, slot.rewritten = slot.present_version(), False
        self._detached, self._caching = None, False
        mine = [reached for reached in self.waiting if slot in reached]
        narrowest = min(map(len, mine), default=0)
        mine = [*(reached for reached in mine if len(reached) == narrowest), frozenset()]
        if (value := reduce(added, (self.waiting.pop(reached, None) for reached in mine), None)) is not None:
            self._first, self._claimed[slot] = self._first or slot, value
            self._named |= slot is not self._first or 0 < narrowest < len({one.name for one in self.all})

    def take(self) -> Tensor | dict[str, Tensor] | None:
        """Those of the step that ends."""
        claimed, self._claimed = self._claimed, {}
        if self._named and claimed:
            return {slot.name: value for slot, value in claimed.items()}
        return next(iter(claimed.values()), None)

    def _name(self, parameters: list[Tensor]) -> str:
        """The outermost modules that hold these and no others."""
        wanted, names = set(map(id, parameters)), []
        modules = list(self._roots.items())
        for name, module in modules:
            held = {id(one) for one in module.parameters() if one.requires_grad or id(one) in wanted}
            if held and held <= wanted:
                names.append(name or "model")
                wanted -= held
            elif held & wanted and name.count(".") < 2:
                modules += [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
        return "+".join(names) if 0 < len(names) <= 3 else "other"
