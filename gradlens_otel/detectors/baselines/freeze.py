"""Keeps the baselines from learning a rise. It lasts until its figure and the loss are back, or it proves harmless."""

from collections.abc import Mapping

from gradlens_otel.catalog import BLOW_UPS, KINDS, RISES, Kind
from gradlens_otel.detectors.baselines.loss_history import LossHistory
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.recovery import Recovery
from gradlens_otel.detectors.baselines.series import LAG
from gradlens_otel.detectors.finding import Finding
from gradlens_otel.records import Sample

SETTLE = 1000  # steps after which higher gradients that do no harm, and rise no more, are the usual ones
_WITHOUT_A_PEAK = SETTLE // 4


class Freeze:
    def __init__(self, past: Baselines) -> None:
        self._past = past
        self._recovery: Recovery | None = None
        self._steps = self._since_peak = 0

    def observe(
        self,
        sample: Sample,
        history: LossHistory,
        findings: dict[Kind, Finding],
        paged: Mapping[Kind, Finding],
    ) -> bool:
        """Puts what `paged` back among the findings while the loss is not back. True once the rise has settled."""
        past, rises = self._past, [findings[kind] for kind in RISES if kind in findings]
        if rises and self._recovery is None:
            past.forget(LAG)
            self._recovery = Recovery(past, history, min(rise.step for rise in rises))
        if (recovery := self._recovery) is not None:
            recovery.observe(sample.loss)
            if not rises and recovery.as_good is False:
                rises += [findings.setdefault(kind, finding) for kind, finding in paged.items()]
        past.frozen = bool(rises)
        if not rises or recovery is None:
            self._recovery, self._steps = None, 0
            past.learn()
            return False
        self._steps += 1
        self._since_peak = 0 if any(rise.peak_step == sample.step for rise in rises) else self._since_peak + 1
        held = self._steps >= SETTLE and self._since_peak >= _WITHOUT_A_PEAK
        harmless = all(KINDS[kind].may_settle for kind in findings if kind in BLOW_UPS)
        return held and harmless and bool(recovery.as_good)
