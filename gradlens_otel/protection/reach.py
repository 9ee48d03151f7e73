"""Whether protection can act wholly. Where it cannot, it stays out, and the incident opens as usual."""

import inspect
import weakref
from typing import Any

from torch import nn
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

    @no_grad_no_modes
    def outside(self) -> str | None:
        """What has changed since the last call that a rollback would leave as it is."""
        layout, stepped, self.others_stepped = self._tracker.layout, self.others_stepped, 0
        if stepped:
            return "an optimizer trains weights that are not watched"
        if new := self._searched is not layout.names:
            self._searched, self._copies = layout.names, list(map(weakref.ref, _copies_of(layout)))
        alive = (one for reference in self._copies if (one := reference()) is not None)
        starts = (local(one.data).flatten()[:_COMPARED] for one in alive)
        before, self._sums = self._sums, [float(one.abs().float().sum().nan_to_num()) for one in starts]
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
        self._versions: dict[int, int] = {}
        self._written: set[int] = set()
        self._state: int | None = None

    def are_news(self, optimizer: Optimizer) -> bool:
        return not self._since(optimizer) <= self._written or self._state not in (None, id(optimizer.state))

    def before_update(self, optimizer: Optimizer) -> bool:
        """Gives `are_news`."""
        news, self._written = self.are_news(optimizer), self._since(optimizer)
        return news

    def after_update(self, optimizer: Optimizer) -> None:
        self._versions = {id(one): one._version for one in parameters_of(optimizer)}
        self._state = id(optimizer.state)

    def _since(self, optimizer: Optimizer) -> set[int]:
        held, versions = parameters_of(optimizer), self._versions
        return {id(one) for one in held if versions.get(id(one), one._version) != one._version}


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
