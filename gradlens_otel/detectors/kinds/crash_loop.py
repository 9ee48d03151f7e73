"""crash_loop: attempt after attempt begins at the same step, and fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Cause, Detector, Finding
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Sample

_BY_A_PROGRAM = 60.0  # seconds from an end to the next start, within which no person mends a script
_LONGEST_PAUSE = 3600.0
_CLEARLY_PAST = 10  # steps


@dataclass
class CrashLoop(Detector):
    """It opens as an attempt begins, and ends once the run is clearly past where those attempts failed."""

    attempts: int = 3
    waits_for = ("time",)

    def __post_init__(self) -> None:
        self._furthest = 0.0

    def on_restart(self, attempts: Sequence[Attempt], by_launcher: bool) -> Finding | None:
        *earlier, this = attempts[-self.attempts - 1 :]
        step = this.first_step or 0
        endings = ("failed", "lost")  # a pre-emption reads `stopped`
        stuck = all(one.state in endings and one.first_step in (step, None) for one in earlier)
        pause = max((later.started - one.updated for one, later in pairwise([*earlier, this])), default=0)
        unattended = pause < (_LONGEST_PAUSE if by_launcher or step > 1 else _BY_A_PROGRAM)
        if len(earlier) == self.attempts and stuck and unattended:
            furthest = max(one.last_step or step for one in earlier)
            self._furthest = furthest + max(_CLEARLY_PAST, (furthest - step) / 2)
            how = f"with {earlier[-1].error_type}" if earlier[-1].error_type else "by being killed"
            message = (
                f"The run has begun at step {step:,} again, after {self.attempts} attempts from there that got no "
                f"further than step {furthest:,}. The last ended {how}."
            )
            self._finding = Finding("critical", step, message)
        return self._finding

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if sample.step > self._furthest:
            self._finding = None
        return self._finding

    causes: ClassVar = {
        "fails_again": Cause(
            "Each attempt fails before it saves a checkpoint, so the next does the same steps again.",
            "Read the last attempt's exception or exit code. Look for a bad batch or a lack of memory at that step.",
        )
    }
