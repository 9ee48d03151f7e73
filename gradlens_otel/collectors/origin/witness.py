"""Decides which steps' batches and graphs are looked at. An ordinary step only has its loss compared."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradlens_otel.collectors.gradients.collector import GradientCollector
from gradlens_otel.collectors.gradients.reading import Reading
from gradlens_otel.collectors.origin.batches import Batches, without_overwritten
from gradlens_otel.collectors.origin.looks import Held, Look, Seen, look_at
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.step import Step
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.records import Operation
from gradlens_otel.torch_access import bad_node
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.hooks.internals import has_peers, is_capturing

ROUTINE = 64  # each of the first so many steps is looked at, and then one in so many
_WARM_UP = 8  # steps in which a device may be compiling or capturing, and gets no routine look
_MOST_WAITING = 16  # steps whose figures are still on a device
_STREAK = 10  # bad steps in a row, after which the weights are to blame
_MEMORY, _DEVIATIONS, _NORM_FACTOR = 0.05, 5.0, 2.5  # all looser than the detectors'
_MOST_OWED, _LOOK_COST = 256, 32  # so unusual steps get one look in 32 steps, and 8 in a burst


class _BadPass(NamedTuple):
    batches: list[Seen]
    operation: Operation | None


class Witness(Subscriber):
    """`wait` waits for the device. It is used only at a step that went bad before, or if `may_wait` says so."""

    def __init__(
        self, context: CollectorContext, gradients: GradientCollector, wait: Callable[[], None]
    ) -> None:
        self.guard = context.health.guard("origin")
        self.may_wait: Callable[[], bool] = bool
        self.ask_bad_steps: Callable[[], Collection[int] | None] | None = None  # None while the store opens
        self._copier, self._tracker, self._gradients = context.copier, context.tracker, gradients
        self._keep, self._wait = context.settings.save_batches and context.settings.store, wait
        self._bad_steps: Collection[int] = ()  # of the attempt before
        self._loss: Callable[[], Tensor | None] | None = None  # of this pass, if it was seen to be finite
        self._bad: _BadPass | None = None
        self._waiting: deque[tuple[Step, int, list[Held], _BadPass | None]] = deque()
        self._count = self._streak = self._owed = 0
        self._mean = self._deviation = self._norm = math.nan
        self._last_loss: float | None = None
        self._tracker.timer.subscribers += (self,)
        gradients.on_doubt = self._after_backward
        self.clear()

    def clear(self) -> None:
        self._batches = batches = Batches()
        self._tracker.loaders.on_batch, self._tracker.timer.batches = batches.loaded, batches
        self._waiting.clear()

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        self._batches.passes += 1
        self._loss, self._gradients.doubts = None, False
        if len(outputs) != 1 or type(loss := outputs[0]) is not Tensor or loss.numel() != 1:
            return
        if self._bad is not None or self._streak >= _STREAK:
            return
        if (value := loss.item() if copiers.on_host(loss) else self.guard(self._read_closely, loss)) is None:
            return
        if value - value == 0:
            self._loss = weakref.ref(loss)
        else:
            self.guard(self._note_bad_pass, lambda: bad_node.in_forward(loss, self._tracker.layout))

    def end_step(self, step: Step) -> Sequence[Look]:
        """Gives the looks at this step and at earlier ones, as far as their figures are known."""
        try:
            batches, bad, self._bad = self._batches.end_step(), self._bad, None
            if self.ask_bad_steps is not None:
                self._learn_bad_steps()
            if not self._copier.sent:
                return self._judge(step, batches, bad)
            self._waiting.append((step, self._copier.sent, batches, bad))
            return self.landed()
        except Exception as error:
            self.guard.count(error)
            self.clear()
            return ()

    def landed(self) -> list[Look]:
        self._copier.land()
        waiting, looks = self._waiting, list[Look]()
        while waiting and waiting[0][1] <= self._copier.landed and not is_capturing():
            step, _, batches, bad = waiting.popleft()
            looks += self._judge(step, batches, bad)
        if len(waiting) > _MOST_WAITING:  # the oldest stay, since the first bad step is the one that tells
            self._batches.release(waiting.pop()[2])
        return looks

    def _judge(self, step: Step, batches: list[Held], bad: _BadPass | None) -> Sequence[Look]:
        for held in batches:
            self._batches.size -= held.size
        loss = step.loss if step.loss is None or type(step.loss) is float else copiers.settle(step.loss)
        if loss is None and step.losses:
            loss = sum(map(copiers.settle, step.losses.values()))
        norm = 0.0
        for part in step.gradient:
            for _, norms in part.reading.norms.pieces:
                norm = math.hypot(norm, *norms.tolist())
        value, before, self._last_loss = loss or 0.0, self._last_loss, loss
        self._count += 1
        self._owed -= self._owed > 0
        if nonfinite := bad is not None or (value + norm) * 0 != 0:
            self._streak += 1
            unusual = self._streak <= _STREAK
        else:
            if self._mean != self._mean:
                self._mean, self._deviation, self._norm = value, abs(value) / 10, norm
            rise, limit, self._streak = value - self._mean, _DEVIATIONS * self._deviation, 0
            unusual = (rise > limit or norm > _NORM_FACTOR * self._norm) and self._owed < _MOST_OWED
            self._owed += unusual * _LOOK_COST
            if rise > limit > 0:  # so that one spike does not hide the next
                rise = limit
            self._mean += _MEMORY * rise
            self._deviation += _MEMORY * (abs(rise) - self._deviation)
            if norm:
                self._norm += _MEMORY * (min(norm, _NORM_FACTOR * self._norm or norm) - self._norm)
        routine = not nonfinite and (self._count <= ROUTINE or not self._count % ROUTINE)
        if not (unusual or routine or step.number in self._bad_steps):
            return ()
        if self._count <= _WARM_UP and not nonfinite and step.number not in self._bad_steps:
            batches = [one for one in batches if all(map(copiers.on_host, one.tensors.values()))]
        seen = bad.batches if bad else self.guard(self._look, batches, unusual) or []
        own, sure = bad is not None or not math.isfinite(value), not self._batches.reads_ahead
        return [Look(step.number, seen, unusual, nonfinite, own, bad and bad.operation, before, sure)]

    def _look(self, batches: list[Held], whole: bool) -> list[Seen]:
        if len(batches) > 1 or self._waiting or self._batches.fetched:
            later = [one for waiting in self._waiting for one in waiting[2]]
            batches = without_overwritten(batches, later)
        return [look_at(one, self._copier, whole, whole and self._keep) for one in batches]

    def _note_bad_pass(self, search: Callable[[], Operation | None]) -> None:
        self._bad = _BadPass(self._look(self._batches.of_last_pass(), True), None)
        self._bad = self._bad._replace(operation=search())

    def _after_backward(self, reading: Reading) -> None:
        """A scaler's overflow is born in backward too, and is no operation's fault."""
        loss, self._loss = self._loss and self._loss(), None
        if loss is None or reading.scale or reading.unknown_scale:
            return
        if not reading.norms.known_nonfinite:
            self._wait()
            if math.isfinite(reading.norms.values().sum()):
                return
        if found := self.guard(bad_node.in_backward, loss, self._tracker.layout, has_peers()):
            self.guard(self._note_bad_pass, lambda: found)

    def _read_closely(self, loss: Tensor) -> float | None:
        """Before the first log(), the step's number is not known."""
        self._learn_bad_steps()
        again = self._tracker.step + 1 in self._bad_steps or (
            self._bad_steps and not self._tracker.phases.started
        )
        if not (again or self.may_wait()) or is_capturing() or not copiers.is_readable(loss):
            return None
        number = self._copier.number(loss)
        self._wait()
        self._gradients.doubts = True
        return copiers.settle(number) if self._copier.landed >= self._copier.sent else None

    def _learn_bad_steps(self) -> None:
        if self.ask_bad_steps is not None and (steps := self.ask_bad_steps()) is not None:
            self._bad_steps, self.ask_bad_steps = steps, None
