"""What an engine is: the part that knows where a way of training keeps its gradients, and when they are final."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from gradlens_otel.collectors.hooks.backward import BackwardHooks
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.records import Floats


class Unavailable(NamedTuple):
    """Why the model's gradient cannot be known."""

    reason: str  # a label's value
    why: str


class Sharding(NamedTuple):
    """With no `ranks` and no `doubt`, this rank holds the whole gradient."""

    doubt: Unavailable | None = None  # then only the detectors see this rank's own
    ranks: tuple[int, ...] = ()  # whose shards add up to it
    weights: Floats | None = None  # of this rank's square in each parameter's sum; 0 for one held whole


WHOLE = Sharding()


class LocalGradients(NamedTuple):
    tensors: list[Tensor | None]  # this rank's part of each of the layout's parameters' gradients
    sharding: Sharding = WHOLE


class Engine(Protocol):
    """One is made for each scan of the model. Of `ENGINES`, the first that claims the model is used."""

    def __init__(self, layout: Layout, hooks: BackwardHooks) -> None: ...

    def claims(self) -> bool: ...

    def attach(self, on_ready: Callable[[list[int]], object]) -> Unavailable | None:
        """Have `on_ready` called once gradients are reduced, and not yet clipped, with their order if known."""

    def detach(self) -> None: ...

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        """None if a later backward completes them. `by_hand` is the user's word that they have been reduced."""
