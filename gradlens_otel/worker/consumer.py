"""What a consumer is: a part of the worker that takes samples, or gives series, or both."""

from collections.abc import Sequence

from gradlens_otel.catalog import Metric
from gradlens_otel.records import Sample, Series


class Consumer:
    """Each is listed in `session.py`, and overrides what it needs."""

    def add(self, samples: Sequence[Sample]) -> None:
        """Take one or more samples, in order."""

    def tick(self, now: float) -> None:
        """It is called about four times a second while the run lasts."""

    def forget(self) -> None:
        """Some samples were lost to an error, so the last figures must not pass for the latest."""

    def series(self, now: float) -> dict[Metric, Series]:
        return {}
