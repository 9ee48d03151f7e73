"""Whether protection can act wholly. Where it cannot, it stays out, and the incident opens as usual."""

import inspect
import weakref
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.loop.engines.base import Engine
from gradlens_otel.loop.engines.ddp import wrappers_of
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout, local
from gradlens_otel.torch_access.model.optimizers import parameters_of

SEARCHES = "{} looks at the gradient more than once in an update, and may reject what it sees"
_COMPARED = 1024  # elements of a copy's weight
_version_of = attrgetter("_version")


class Reach:
    """What `obstacle` finds is the same on every rank, so that all leave their collectives at the same point."""

    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._engine: weakref.ref[Engine] | None = None
        self._wrappers: list[weakref.ref[Any]] = []
        self._plain: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # known to need no closure
        self._copies: list[weakref.ref[nn.Parameter]] = []  # one weight of each
        self._sums: list[float] = []
        self._searched: object = None  # the names of the layout whose copies are known
        self.others_stepped = 0  # optimizers that hold none of the model, since `outside` was last asked

    def obstacle(self, optimizer: Optimizer | None = None) -> str | None:
        """To skips, and so to rollbacks too."""
        if not (engine := self._tracker.engine).can_skip:
            return f"under {engine.name}, the ranks cannot be made to skip the same updates"
        if engine.under_ddp and self._is_joining(engine):
            return "under join(), the ranks make different numbers of updates"
        if optimizer is not None and optimizer not in self._plain:
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                return SEARCHES.format(type(optimizer).__name__)
            self._plain.add(optimizer)
        return None

    def outside(self) -> str | None:
        """What has changed since the last call that a rollback would leave as it is."""
        layout, stepped, self.others_stepped = self._tracker.layout, self.others_stepped, 0
        if stepped:
            return "an optimizer trains weights that are not watched"
        if new := self._searched is not layout.names:
            self._searched, self._copies = layout.names, list(map(weakref.ref, _copies_of(layout)))
        alive = [one for reference in self._copies if (one := reference()) is not None]
        before, self._sums = self._sums, list(map(_sum_of, alive))
        if not new and not set(self._sums) <= set(before):
            return "a copy of the model that is not watched, such as an average, changes with it"
        return None

    def _is_joining(self, engine: Engine) -> bool:
        if self._engine is None or self._engine() is not engine:
            self._engine = weakref.ref(engine)
            self._wrappers = list(map(weakref.ref, wrappers_of(self._tracker.layout)))
        configs = (getattr(reference(), "_join_config", None) for reference in self._wrappers)
        return any(one is not None and one.enable for one in configs)


class Writes:
    """Notices that the program has replaced what an optimizer trains, as it does for a new fold or a checkpoint.

    A weight that was also written to before the last update is clipped or projected, which is a part of training.
    """

    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._versions: list[int] = []
        self._written: set[int] = set()  # ids, before the last update
        self._state: int | None = None

    def are_news(self, optimizer: Optimizer, updating: bool = False) -> bool:
        written: set[int] = set()
        if (versions := list(map(_version_of, self._held))) != self._versions:
            pairs = zip(self._held, versions, self._versions, strict=True)
            written = {id(one) for one, now, before in pairs if now != before}
        news = not written <= self._written or self._state not in (None, id(optimizer.state))
        if updating:
            self._written = written
        return news

    def after_update(self, optimizer: Optimizer) -> None:
        self._held, self._state = parameters_of(optimizer), id(optimizer.state)
        self._versions = list(map(_version_of, self._held))


@no_grad_no_modes
def _sum_of(weight: Tensor) -> float:
    return float(local(weight.data).flatten()[:_COMPARED].abs().float().sum().nan_to_num())


def _copies_of(layout: Layout) -> list[nn.Parameter]:
    """One weight of each module that is built like the model or a main part of it: the last that is trained there."""
    wanted: dict[type, dict[object, int]] = {}
    for path, module in layout.modules.values():
        weights = [] if "." in path else list(module.parameters())
        if trained := [place for place, one in enumerate(weights) if one.requires_grad]:
            wanted.setdefault(type(module), {})[tuple(one.data.shape for one in weights)] = trained[-1]
    found = []
    for module in instances(nn.Module):
        if type(module) in wanted and "_parameters" in vars(module):
            weights = list(module.parameters())
            if not any(id(one) in layout.positions or one.is_meta for one in weights):
                place = wanted[type(module)].get(tuple(one.data.shape for one in weights))
                found += [] if place is None else [weights[place]]
    return found
