"""Where a NaN or a spike began: the layer, the operation and the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradlens_otel.records.layers import named


class Origin(NamedTuple):
    """Where NaN or infinity first appeared in a step."""

    # weight: it was in that layer's parameters before this step's update. input: in what that layer was fed
    # from outside. forward: in its output. backward: the loss was finite, and its gradient went bad first.
    # statistics: in that norm layer's running statistics, while the parameters are finite.
    source: Literal["weight", "input", "forward", "backward", "statistics"]
    layer: str


class Operation(NamedTuple):
    """The first that gave NaN or infinity."""

    name: str  # as autograd has it
    layer: str | None = None
    after: str | None = None  # the last layer with parameters that ran before it
    backward: bool = False  # its value was finite, and its gradient was not
    outside: bool = False  # what it was given from outside the model is to blame
    half: bool = False  # it ran in float16

    def __str__(self) -> str:
        where = f", after {named(self.after)}" if self.after else ""
        where = f", in {named(self.layer)}" if self.layer else where
        if self.backward:
            return f"The gradient most likely went bad in {self.name}{where}."
        return f"The first operation that was not finite is {self.name}{where}."


ODDITIES = ("not finite", "every label ignored", "huge", "all zero")  # of a row, the gravest first
REPEATS = "repeats"  # the topic of the note that a resumed run has the same batches again


@dataclass(frozen=True)
class BadBatch:
    """The batch of a step that went wrong. It is blamed only if it has `rows`."""

    step: int
    rank: int
    rows: tuple[int, ...]  # that stand out
    indices: tuple[int, ...] | None  # their places in the dataset, or the whole batch's
    how: str | None = None  # one of ODDITIES
    tensor: str | None = None  # in which they do
    path: str | None = None  # with `save_batches`. Among the facts, it starts from the run's folder

    def told(self, with_rank: bool) -> str:
        batch = f"the batch of step {self.step:,}{f' on rank {self.rank}' * with_rank}"
        among = "among " * (0 < len(self.rows) < len(self.indices or ()))
        places = f" ({among}dataset {_numbers('index', 'indices', self.indices)})" if self.indices else ""
        if not self.rows:
            return f"No row stands out in {batch}{places}."
        rows = f"{_numbers('row', 'rows', self.rows)}{places} stand{'s' * (len(self.rows) == 1)} out"
        return f"In {batch}, {rows}: {self.how} in {self.tensor}."


def _numbers(one: str, many: str, numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 8:,} more" * (len(numbers) > 8)
    return f"{one if len(numbers) == 1 else many} {', '.join(map(str, numbers[:8]))}{more}"
