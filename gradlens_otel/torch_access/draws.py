"""Which places of its dataset a DataLoader's batch came from. The sampler is only listened to."""

import weakref
from functools import partial
from inspect import isfunction, ismethod, isroutine
from types import CodeType
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.stacks import callers_variable

_MOST_OWED = 4096
_REORDERING = {"sort", "sorted", "argsort", "shuffle", "permutation", "randperm", "reverse", "reversed"}


class Unordered(list[Any]):
    """Places whose rows may come in another order."""


class Draws:
    """Of one iterator. Workers are given their places some batches ahead, and may answer out of order."""

    def __init__(self, source: Any, known: dict[int, "Draws"]) -> None:
        self.has_workers = bool(getattr(source, "_num_workers", 0))
        self.kind = Unordered if _may_reorder(getattr(source, "_collate_fn", None)) else list
        self.last: Any = None  # without workers
        self.owed: dict[int, Any] = {}  # with them, by the task's number
        # Accelerate's loader hands a batch on only once it has fetched the next.
        self.lags = callers_variable("self", _is_accelerates) is not None
        self.next: tuple[Any, Any] | None = None
        key = id(source)
        self._watcher, known[key] = weakref.ref(source, lambda _: known.pop(key, None)), self

    def answered(self, source: Any) -> Any:
        """The places of the batch that a worker has just delivered, if they are known."""
        done = sorted(self.owed.keys() - source._task_info.keys())  # those that raised are among them
        places = list(map(self.owed.pop, done))
        return places[-1] if len(done) == 1 or (done and getattr(source, "_in_order", True)) else None


def follow_draws(patches: Patches, known: dict[int, Draws]) -> None:
    """Notes the draws of every iterator, by its id, since one that is made for training looks like any other."""

    def draw(source: Any, /) -> Any:
        places = patch.__wrapped__(source)
        draws = known.get(id(source)) or Draws(source, known)
        # A sampler may fill its list again.
        draws.last = draws.kind(places) if type(places) is list else places
        if draws.has_workers:
            task = getattr(source, "_send_idx", 0)
            if not task or len(draws.owed) > _MOST_OWED:  # persistent workers count each epoch from 0
                draws.owed.clear()
            draws.owed[task] = draws.last
        return places

    patch = patches.wrap(_BaseDataLoaderIter, "_next_index", draw)


def _may_reorder(collate: Any, depth: int = 2) -> bool:
    """A worker's collate_fn cannot be watched, so this goes by the names in its code, and in what that calls."""
    while isinstance(collate, partial):
        collate = collate.func
    function = collate if isroutine(collate) else getattr(type(collate), "__call__", None)  # noqa: B004
    codes = [code] if (code := getattr(function, "__code__", None)) else []
    for code in codes:
        codes += (one for one in code.co_consts if isinstance(one, CodeType))
    names = {name for code in codes for name in code.co_names}
    if not _REORDERING.isdisjoint(names):
        return True
    owner = collate.__self__ if ismethod(collate) else collate  # its own __getattr__ may raise anything
    scope = {**getattr(function, "__globals__", {}), **vars(type(owner))}
    return depth > 0 and any(
        _may_reorder(scope[one], depth - 1) for one in names if isfunction(scope.get(one))
    )


def _is_accelerates(code: CodeType) -> bool:
    return code.co_qualname in ("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")
