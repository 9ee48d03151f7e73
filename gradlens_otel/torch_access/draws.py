"""Which places of its dataset a DataLoader's batch came from. The sampler is only listened to."""

from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.stacks import callers_variable

_MOST_OWED = 4096


class Draws:
    """Of one iterator. Workers are given their places some batches ahead, and may answer out of order."""

    def __init__(self) -> None:
        self.owed: dict[int, Any] = {}  # by the task's number
        # Accelerate's loader hands a batch on only once it has fetched the next.
        self.lags: bool | None = None
        self.next: tuple[Any, Any] | None = None

    def delivered(self, source: Any, batch: Any, ended: bool) -> tuple[Any, Any] | None:
        """The batch that the loop gets now, with its places if they are known."""
        places = None
        if (tasks := getattr(source, "_task_info", None)) is None:
            places = self.owed.pop(0, None)
        else:
            done = sorted(self.owed.keys() - tasks.keys())  # those that raised are among them
            for task in done:
                places = self.owed.pop(task)
            if len(done) > 1 and not getattr(source, "_in_order", True):
                places = None
        if self.lags is None:
            self.lags = callers_variable("self", _is_accelerates) is not None
        found = None if ended else (batch, places)
        if self.lags:
            found, self.next = self.next, found
        return found


def follow_draws(patches: Patches, draws: "WeakKeyDictionary[Any, Draws]") -> None:
    """Notes the draws of every iterator, since one that is made for training looks like any other."""

    def draw(source: Any, /) -> Any:
        places = patch.__wrapped__(source)
        if (own := draws.get(source)) is None:
            own = draws[source] = Draws()
        task = getattr(source, "_send_idx", 0)
        if not task or len(own.owed) > _MOST_OWED:  # persistent workers count each epoch from 0
            own.owed.clear()
        own.owed[task] = places[:] if type(places) is list else places
        return places

    patch = patches.wrap(_BaseDataLoaderIter, "_next_index", draw)


def _is_accelerates(code: Any) -> bool:
    return bool(code.co_qualname in ("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__"))
