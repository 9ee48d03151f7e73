"""What the experiment trackers share: the figures of a stretch of steps, and a thread that sends them."""

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradlens_otel.catalog import FIELDS, FIGURES, LAYER_GRADIENT_NORM
from gradlens_otel.catalog.parts import PART_COLUMNS
from gradlens_otel.groups import group_layers, join_values
from gradlens_otel.records import Change, Layers, Sample, Update
from gradlens_otel_exporters.encoding import encodable
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.threads import Repeater

PREFIX = "gradlens/"
# Seconds between two sendings. Between those, it is a hundredth of the run's age.
SHORTEST_GAP, LONGEST_GAP = 1.0, 30.0
MOST_GROUPS = 32


class Point(NamedTuple):
    step: int
    value: float


class Stretch:
    """Each figure's latest value, and the peaks. Every point is the true value of its own step."""

    def __init__(self) -> None:
        self._last: Sample | None = None
        self._read: Sample | None = None  # the last with a gradient
        self._peaks: dict[str, Sample] = {}
        self._sampled: dict[str, Point] = {}
        self._layers: dict[str, tuple[int, Layers]] = {}
        self._sums = dict.fromkeys(("seconds", "steps", "samples", "tokens"), 0.0)
        self._parts: defaultdict[str, float] = defaultdict(float)

    def add(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if sample.is_logged:
                self._last = sample
            if sample.loss is not None:
                self._keep_peak("loss", sample)
            if sample.gradient_norm is not None and sample.parameters:
                self._keep_peak("gradient_norm", sample)
                self._read = sample
            if sample.step_seconds:
                amounts = (sample.step_seconds, 1, sample.samples or 0, sample.tokens or 0)
                for name, more in zip(self._sums, amounts, strict=True):
                    self._sums[name] += more
                for part, seconds in sample.parts.items():
                    self._parts[part] += seconds
            for column in sample.figures:
                if FIGURES[column].sampled and FIGURES[column].metric:
                    self._sampled[column] = Point(sample.step, sample.figures[column])
            for series in sample.layers.keys() & FIELDS.keys() if sample.layers else ():
                self._layers[series] = (sample.step, sample.layers[series])

    def points(self) -> dict[str, Point]:
        points, layers = dict(self._sampled), dict(self._layers)
        if (last := self._last) is not None:
            figures = last.published()
            if last.unread and (read := self._read) is not None:
                points["grad_norm"] = Point(read.step, read.published()["grad_norm"])
            for unit in (unit for unit in ("steps", "samples", "tokens") if self._sums[unit]):
                figures[f"{unit}_per_second"] = self._sums[unit] / self._sums["seconds"]
            for part in self._parts.keys() & PART_COLUMNS.keys():
                figures[PART_COLUMNS[part]] = self._parts[part] / self._sums["steps"]
            points |= {name: Point(last.step, value) for name, value in figures.items()}
        for name, figure in (("loss_max", "loss"), ("grad_norm_max", "gradient_norm")):
            if (peak := self._peaks.get(figure)) is not None:
                points[name] = Point(peak.step, getattr(peak, figure))
        if (peak := self._peaks.get("gradient_norm")) is not None and peak.gradients is not None:
            layers[LAYER_GRADIENT_NORM.series] = (peak.step, peak.gradients)
        for series, (step, (names, values)) in layers.items():
            places = defaultdict(list)
            for place, group in enumerate(group_layers(names, MOST_GROUPS).values()):
                places[group].append(place)
            for group, members in places.items():
                joined = join_values(values[members], FIELDS[series].joined)
                points[f"{series}/{group}"] = Point(step, float(joined))
        return {PREFIX + encodable(name): point for name, point in points.items()}

    def _keep_peak(self, figure: str, sample: Sample) -> None:
        """The highest finite value, since the latest one and the incidents tell of the others."""
        value, peak = getattr(sample, figure), self._peaks.get(figure)
        if math.isfinite(value) and (peak is None or value > getattr(peak, figure)):
            self._peaks[figure] = sample


class Tracker(Repeater):
    """Sends to the user's own run, and never starts or ends one. A subclass says how to find it, and how to send."""

    how_to_start = ""

    def __init__(self, context: Context) -> None:
        self._active = context.identity.rank == 0
        self._lock = threading.Lock()  # never held while sending
        self._stretch = Stretch()
        self._changes: deque[Change] = deque(maxlen=100)
        self._began, self._sent, self._run_of_user = time.monotonic(), -math.inf, None
        super().__init__(context.guard, SHORTEST_GAP, self._send_if_due, self._send_last)

    def find(self) -> Any:
        """The user's active run, or None. It is called on the tracker's own thread."""
        raise NotImplementedError

    def send(self, run: Any, points: dict[str, Point]) -> None:
        raise NotImplementedError

    def tell(self, run: Any, change: Change) -> None:
        raise NotImplementedError

    def can_take_figures(self, run: Any) -> bool:
        return True

    def publish(self, update: Update) -> None:
        if self._active:
            with self._lock:
                self._stretch.add(update.samples)
                self._changes += (one for one in update.changes if one.incident.severity != "info")

    def _send_if_due(self) -> None:
        now = time.monotonic()
        due = now - self._sent >= min(LONGEST_GAP, (now - self._began) / 100)
        # While it fails, a call that tries nothing would pass for one that works.
        if due or self._changes or self._guard.status.reason:
            self._sent = now
            self._send(last=False)

    def _send_last(self) -> None:
        self._send(last=True)
        if self._active and self._run_of_user is None:
            message = f"nothing was sent to {self._guard.name}: {self.how_to_start}."
            self._guard.status.say_once("none", message)

    def _send(self, last: bool) -> None:
        if not self._active or (run := self.find()) is None:
            return
        self._run_of_user = run
        try:
            while self._changes:
                change = self._changes[0]  # which stays until the tracker has taken it
                self.tell(run, change)
                with self._lock:
                    if self._changes[0] is change:
                        self._changes.popleft()
        finally:
            if last or self.can_take_figures(run):
                with self._lock:
                    stretch, self._stretch = self._stretch, Stretch()
                if points := stretch.points():
                    self.send(run, points)


def told(change: Change) -> str:
    incident = change.incident
    if incident.resolved_step is not None:
        return encodable(f"Ended at step {incident.resolved_step:,}. {incident.message}")
    cause = f" Likely cause: {change.cause[1]}" if change.cause else ""
    return encodable(f"{incident.severity.capitalize()}: {incident.message}{cause}")
