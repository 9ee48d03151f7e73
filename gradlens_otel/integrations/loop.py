"""What every integration does on the user's behalf: add up micro-batches, open phases, and log each step."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from gradlens_otel.detectors.training_kind import classify
from gradlens_otel.guard import Health
from gradlens_otel.integrations import trainers
from gradlens_otel.integrations.batches import BatchCounter, Inputs
from gradlens_otel.integrations.metrics import Metrics
from gradlens_otel.monitor import Monitor
from gradlens_otel.records import LoopEvidence
from gradlens_otel.torch_access.hooks.patches import Patches


class Loop:
    """Values stay tensors, so that no device is waited for."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.patches = Patches()
        self.metrics = Metrics(monitor.log_metrics)
        self.step = 0  # the last that was logged
        self._session = session = monitor._session
        self.tracker = None if session is None else session.tracker
        self.name = "off" if session is None else session.identity.run
        self.guard = (Health() if session is None else session.health).guard("integration")
        self._phase = ExitStack()
        self._phase_name: str | None = None
        self._counter = BatchCounter(self.guard)
        if self.tracker is not None:
            self.tracker.subscribe(self._counter)

    def follow(self, trainer: object) -> None:
        """Go by what a Hugging Face trainer shows, if it is one."""
        self._counter.rows_for_each = trainers.rows_for_each(trainer)
        if self._session is not None:
            inspector = self._session.recorder.inspector
            inspector.evidence = inspector.evidence._replace(declared=trainers.training_of(trainer))

    @property
    def is_reinforcement(self) -> bool:
        """Whether the loop itself shows that. A trainer's loop has the usual shape, whatever it trains."""
        evidence = self._session.recorder.inspector.evidence if self._session else LoopEvidence()
        return classify(None, evidence._replace(declared=None), None) == "reinforcement"

    def steps_done(self) -> int:
        """Before this process: as the framework counts, or else by the checkpoint that was loaded."""
        done = self.guard(trainers.steps_done)
        if done is None and self._session is not None:
            done = self.guard(self._session.steps_done)
        return done or 0

    def overrule_saves(self) -> None:
        """The framework moves what the script saves, so only `in_phase` names checkpoints."""
        if self._session is not None:
            self._session.saves.overrule()

    def let_go(self) -> None:
        if self._session is not None:
            self._session.model = None

    def release_model(self) -> None:
        if self._session is not None and self._session.live:
            self.switch(None)
            self._session.release_model()

    def losses_arrived(self, losses: Sequence[Tensor]) -> None:
        if self.tracker is not None:
            self.tracker.losses_arrived(losses)

    def add_batch(self, batch: object) -> None:
        if self.tracker is not None:
            self.tracker.timer.on_input = None
            self.tracker.batch_arrived(batch)

    def add_metrics(self, metrics: Mapping[str, object]) -> None:
        self.guard(self.metrics.add, metrics, "framework")
        self.metrics.flush()

    def log(self, step: int, loss: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self.metrics.flush()
        samples, tokens, positions = self._counter.take()
        if self._session is not None:
            self._session.recorder.positions = positions
        self.step = step
        self.monitor.log(loss, metrics, samples=samples, tokens=tokens, step=step)

    def switch(self, phase: str | None) -> None:
        """End the phase that is open, and begin another or none."""
        if phase != self._phase_name:
            self._phase.close()
            self._phase_name = phase
            if phase is not None:
                self._phase.enter_context(self.monitor.phase(phase))

    def in_phase(self, name: str, path: Callable[..., object] | None = None) -> Callable[..., Any]:
        """A wrapper for `patches`. For a checkpoint, `path` gives its place from the result and the arguments."""

        def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.metrics.flush()
            with self.monitor.phase(name):
                result = original(*args, **kwargs)
            if path is not None and (place := path(result, *args, **kwargs)) is not None:
                self.monitor.checkpoint(str(place))
            return result

        return wrapper

    def declare_evaluation(self) -> None:
        """The framework says when it evaluates, so nothing else is taken for that."""
        if self.tracker is not None:
            self.tracker.timer.finds_evaluation = False

    def count_inputs(self) -> None:
        """Until a loader's batch is seen, take the samples and tokens from what the model is called with."""
        if (session := self._session) is not None:
            self._counter.inputs = Inputs(session.tracker, session.recorder.inspector)
            session.tracker.timer.on_input = self._counter.input_arrived

    def close(self, error: BaseException | None = None) -> None:
        self.metrics.flush()
        self.switch(None)
        self.patches.undo()
        self.monitor.__exit__(None, error, None)


def planned(steps: float) -> dict[str, int]:
    """The setting for a framework's count of steps, which may be infinite or -1."""
    return {"total_steps": int(steps)} if 0 < steps < math.inf else {}
