"""The detectors that are on, and what each of them now sees. It knows them only by their `IncidentKind`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from gradlens_otel.catalog import KINDS, IncidentKind, Kind, Training
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Detector, Finding
from gradlens_otel.detectors.settings import DETECTORS
from gradlens_otel.guard import Guard, Health
from gradlens_otel.records import Sample

_BLANK = Sample(0)


class DetectorSet:
    """With `health`, a detector's errors at a step are counted; without, they are raised."""

    def __init__(
        self, thresholds: Mapping[Kind, Mapping[str, Any]], training: Training, health: Health | None
    ) -> None:
        self.findings: dict[Kind, Finding] = {}
        self._thresholds, self._health = thresholds, health
        self._detectors: dict[Kind, Detector] = {}
        self._failing: dict[Kind, Guard] = {}
        self._unseen = {name for kind in thresholds for name in DETECTORS[kind].waits_for}
        self.renew(training, lambda kind: True)

    def __iter__(self) -> Iterator[Detector]:
        return iter(self._detectors.values())

    @property
    def failing(self) -> list[Kind]:
        return [kind for kind, guard in self._failing.items() if guard.status.reason]

    def renew(self, training: Training, chosen: Callable[[IncidentKind], object]) -> None:
        """Have the chosen ones start again, with no finding. Those that run on the clock never do."""
        old, self._detectors = self._detectors, {}
        for kind, thresholds in self._thresholds.items():
            stays = kind in old and (old[kind].on_the_clock or not chosen(KINDS[kind]))
            if training in KINDS[kind].trainings:
                self._detectors[kind] = old[kind] if stays else DETECTORS[kind](**thresholds)
            if not stays or kind not in self._detectors:
                self.findings.pop(kind, None)
        self._wake(())

    def step(self, sample: Sample, past: Baselines) -> None:
        if self._unseen and self._read_unseen(sample) != self._blanks:
            self._wake([name for name in self._unseen if getattr(sample, name) != getattr(_BLANK, name)])
        findings, failing = {}, self._failing
        for kind, detector in self._awake:
            retrying = kind in failing
            try:
                finding = self._retry(kind, sample, past) if retrying else detector.on_step(sample, past)
            except Exception as error:
                if self._health is None:
                    raise
                failing[kind] = self._health.guard(f"detector_{kind}")
                failing[kind].failed(kind, error)
                finding = self.findings.get(kind)  # an error of ours ends no trouble
            if finding is not None:
                findings[kind] = finding
        self.findings = findings

    def ask(self, question: Callable[[Detector], Finding | None]) -> None:
        """Between two steps. A detector with no answer keeps the finding that it has."""
        self.wake_all()
        for kind, detector in self._detectors.items():
            if (finding := question(detector)) is not None:
                self.findings[kind] = finding

    def tick(self, question: Callable[[Detector], Finding | None]) -> bool:
        """The same for those that run on the clock, whose silence ends their finding. True if any has changed."""
        self.wake_all()
        changed = False
        for kind, detector in self._detectors.items():
            if detector.on_the_clock and (finding := question(detector)) is not self.findings.get(kind):
                changed = True
                self.findings.pop(kind, None)
                self.findings |= {} if finding is None else {kind: finding}
        return changed

    def wake_all(self) -> None:
        self._wake(self._unseen)

    def _wake(self, seen: Iterable[str]) -> None:
        """A log has few of a sample's fields, so most detectors never have anything to judge in it."""
        unseen = self._unseen = self._unseen.difference(seen)
        asleep = {id(one) for one in self if one.waits_for and unseen.issuperset(one.waits_for)}
        self._awake = [(kind, one) for kind, one in self._detectors.items() if id(one) not in asleep]
        self._read_unseen = attrgetter(*unseen or ["step"])
        self._blanks = self._read_unseen(_BLANK)

    def _retry(self, kind: Kind, sample: Sample, past: Baselines) -> Finding | None:
        if not self._failing[kind].has_rested():
            return self.findings.get(kind)
        finding = self._detectors[kind].on_step(sample, past)
        self._failing.pop(kind).worked(kind)
        return finding
