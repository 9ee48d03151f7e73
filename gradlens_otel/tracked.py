"""A loader whose waits are timed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Tracked(Generic[T]):
    """Stands in for the loader: it has its length and attributes, and can be iterated once for each epoch."""

    def __init__(
        self,
        loader: Iterable[T],
        waiting: Callable[[], AbstractContextManager[None]],
        ended: Callable[[], object],
    ) -> None:
        self._ended = ended
        self._loader = loader
        self._waiting = waiting
        self._batches: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        with self._waiting():  # this is where a DataLoader starts its workers
            batches = iter(self._loader)
        # Not a generator, which would end at the first batch that raises, where a loader can go on.
        return map(self._next_of, repeat(batches))

    def _next_of(self, batches: Iterator[T]) -> T:
        try:
            with self._waiting():
                return next(batches)
        except StopIteration:
            self._ended()
            raise

    def __next__(self) -> T:
        if self._batches is None:
            self._batches = iter(self)
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)
