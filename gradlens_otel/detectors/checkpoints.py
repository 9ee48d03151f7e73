"""Which saved checkpoints are safe to go back to."""

from collections import deque
from dataclasses import replace

from gradlens_otel.catalog import BLOW_UPS, OF_THE_PROCESS, Kind
from gradlens_otel.records import Checkpoint

# While one of these is open, the weights are not worth keeping.
HARMFUL: tuple[Kind, ...] = (*BLOW_UPS, "bad_resume")


class Checkpoints:
    def __init__(self) -> None:
        self.saved: deque[Checkpoint] = deque(maxlen=200)
        self.changed: deque[Checkpoint] = deque(maxlen=1000)  # for the run store to take
        self.gaps: deque[float] = deque(maxlen=5)  # seconds for which the latest ones were waited
        self.since = 0.0  # the time of the last one, or of this process's start

    def add(self, checkpoint: Checkpoint) -> None:
        """A path that is written again no longer holds what it did."""
        kept = [old for old in self.saved if old.path != checkpoint.path]
        if len(kept) >= (self.saved.maxlen or 0):  # the last healthy one must outlast any number of others
            kept.remove(next((old for old in kept if not old.healthy), kept[0]))
        self.saved.clear()
        self.saved.extend([*kept, checkpoint])
        self.changed.append(checkpoint)
        if self.since:
            self.gaps.append(checkpoint.time - self.since)
        self.since = checkpoint.time

    def spoil(self, onset: int) -> None:
        """Trouble is found some steps after it begins, and a checkpoint may have been saved in between."""
        for place, checkpoint in enumerate(list(self.saved)):
            if checkpoint.healthy and checkpoint.step >= onset:
                self.saved[place] = replace(checkpoint, healthy=False)
                self.changed.append(self.saved[place])

    def rewind(self, step: int) -> None:
        """The run does `step` again, so what was saved from there on belongs to a course that it left."""
        self.saved = deque((one for one in self.saved if one.step < step), self.saved.maxlen)

    def last_healthy(self, kind: Kind | None = None, onset: int = 0) -> Checkpoint | None:
        any_step = kind is None or kind in OF_THE_PROCESS
        return next(
            (one for one in reversed(self.saved) if one.healthy and (any_step or one.step < onset)), None
        )

    def advice(self, checkpoint: Checkpoint | None, step: int) -> str:
        """The end of an incident's message. A run that tells of no checkpoints gets none."""
        if checkpoint is None:
            return " No checkpoint from before then is known to be healthy." if self.saved else ""
        at_risk = max(0, step - checkpoint.step)
        steps = "1 step is" if at_risk == 1 else f"{at_risk:,} steps are"
        return (
            f" Last healthy checkpoint: step {checkpoint.step:,} ({checkpoint.path}), "
            f"so {steps} at risk at step {step:,}."
        )
