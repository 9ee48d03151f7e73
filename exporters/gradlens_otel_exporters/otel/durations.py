"""The histogram of step durations, counted a batch at a time, as the SDK's explicit buckets would."""

import math
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from opentelemetry.sdk.metrics.export import HistogramDataPoint

from gradlens_otel.catalog import STEP_DURATION


class Durations:
    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels, self._began = labels, time.time_ns()
        # Counts, sum, least and most. One thread replaces it whole, so any other may read it.
        self._state = ([0] * (len(STEP_DURATION.buckets) + 1), 0.0, math.inf, -math.inf)

    def add(self, durations: Sequence[float]) -> None:
        past, total, least, most = self._state
        counts = past.copy()
        for seconds in durations:
            counts[bisect_left(STEP_DURATION.buckets, seconds)] += 1
            total += seconds
        self._state = (counts, total, min(least, *durations), max(most, *durations))

    def point(self) -> HistogramDataPoint | None:
        """All steps so far, or None before the first."""
        counts, total, least, most = self._state
        times, buckets = (self._began, time.time_ns()), (tuple(counts), STEP_DURATION.buckets)
        point = HistogramDataPoint(self._labels, *times, sum(counts), total, *buckets, least, most)
        return point if point.count else None
