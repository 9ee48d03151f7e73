"""The run that this process is training, as the page sees it."""

from collections.abc import Callable
from pathlib import Path

from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.life import is_silent
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.page.views import VIEWS, Json, Query, attempt_in, without_store
from gradlens_otel_exporters.privacy import page_without_paths, without_paths

Place = Callable[[], tuple[Path, int] | None]  # the store's file and the attempt in it, if all is well there


class Live:
    def __init__(
        self, identity: Identity, snapshot: Callable[[], Snapshot], place: Place, public: bool
    ) -> None:
        self._identity, self._snapshot, self._place, self._public = identity, snapshot, place, public

    def names(self) -> list[Json]:
        return [{"name": self._identity.run}]

    def answer(self, view: str, query: Query) -> object:
        reader = None if (place := self._place()) is None else Reader(place[0], attempt_in(query) or place[1])
        if reader is not None and (view != "summary" or attempt_in(query) or not _is_behind(reader.attempt)):
            content = VIEWS[view](reader, query)
            return page_without_paths(content) if self._public else content
        if view != "summary":
            raise LookupError("This run is not being stored.")
        snapshot = self._snapshot()
        return without_store(self._identity.run, without_paths(snapshot) if self._public else snapshot)


def _is_behind(attempt: Attempt) -> bool:
    """The disk is, since this very process is the writer."""
    return attempt.state == "lost" or (attempt.state == "running" and is_silent(attempt))
