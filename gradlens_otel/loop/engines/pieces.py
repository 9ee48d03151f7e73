"""What an engine says: which part of the model this rank holds, and who holds the rest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradlens_otel.records import Floats


class Unavailable(NamedTuple):
    """Why the model's gradient cannot be known."""

    reason: str  # a label's value
    why: str
    by_hand: bool = False  # read_gradients() is a remedy


class Stage(NamedTuple):
    """This rank's place in a pipeline, whose other ranks hold other parameters."""

    ranks: tuple[int, ...]  # of its pipeline
    index: int  # type: ignore[assignment]
    last: bool  # it has the loss
    later: Mapping[str, int] = {}  # the stage of each layer that is not in stage `index`


class PartialGradient(NamedTuple):
    """A gradient that is one term of a sum over ranks. Its square says nothing, so its elements travel."""

    position: int
    piece: str  # the same on the ranks whose terms add up
    size: int


class Sharding(NamedTuple):
    """With no `ranks` and no `unknown_reason`, this rank holds the whole gradient."""

    unknown_reason: Unavailable | None = None  # then only the detectors see this rank's own
    ranks: tuple[int, ...] = ()  # whose pieces add up to it
    shares: Floats | None = None  # for each parameter, 1 over the number of `ranks` that hold the same piece
    weight_shares: Floats | None = None  # the same for the weights, if they are split in another way
    partials: Sequence[PartialGradient] = ()
    unknown: Sequence[int] = ()  # the parameters whose norm cannot be put together
    stage: Stage | None = None


WHOLE = Sharding()


class LocalGradients(NamedTuple):
    # For each of the layout's parameters, this rank's piece of its gradient, or that piece's norm.
    # It is empty if other ranks hold all of it, and None if there is no gradient.
    tensors: list[Tensor | None]
    sharding: Sharding = WHOLE


class Replicas(NamedTuple):
    """Weights that are the same, bit for bit, on some ranks."""

    ranks: tuple[int, ...]
    tensors: Mapping[int, Tensor]  # by position
