"""The incidents that were open as the last process ended. A restart alone is no evidence that they are over."""

from collections.abc import Collection, Sequence

from gradlens_otel.catalog import BLOW_UPS, HARMFUL, KINDS, OF_THE_PROCESS, Kind
from gradlens_otel.detectors.baselines.recovery import LOSSES, Recovery
from gradlens_otel.records import Incident, Sample

_LONGEST = 1000  # steps


class IncidentsAwaitingRecovery:
    """With `recovery`, the run went on from weights that a blow-up had reached, so its loss must come back too."""

    def __init__(self, waiting: Sequence[Incident] = (), recovery: Recovery | None = None) -> None:
        self.waiting = list(waiting)
        self._recovery = recovery
        self._steps = 0

    @property
    def harmed(self) -> bool:
        return self._recovery is not None and any(one.kind in BLOW_UPS for one in self.waiting)

    def observe(self, sample: Sample, found: Collection[Kind]) -> list[Incident]:
        """Gives those that have now proved to be over. `found` are the kinds that are open."""
        self._steps += sample.loss is not None or sample.step_seconds is not None
        if self._recovery is not None:
            self._recovery.observe(sample.loss)
        over = [one for one in self.waiting if self._is_over(one, sample.step, found)]
        self.waiting = [one for one in self.waiting if one not in over]
        return over

    def _is_over(self, incident: Incident, step: int, found: Collection[Kind]) -> bool:
        if incident.kind in OF_THE_PROCESS:
            return self._steps >= KINDS[incident.kind].shows_after and incident.kind not in found
        # What was slow to show takes as long to show again.
        if self._steps < min(max(LOSSES, 2 * (incident.detected_step - incident.step)), _LONGEST):
            return False
        if incident.kind in BLOW_UPS and step <= incident.detected_step and self._steps < _LONGEST:
            return False  # the batch or the learning rate that caused it may be still to come
        worse = incident.kind in BLOW_UPS and self._recovery is not None and self._recovery.as_good is False
        return not worse and not any(kind == incident.kind or kind in HARMFUL for kind in found)
