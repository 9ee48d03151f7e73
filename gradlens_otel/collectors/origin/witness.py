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
from gradlens_otel.collectors.origin.looks import Glimpse, Held, Look, look_at
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.step import Step
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.records import Operation
from gradlens_otel.torch_access import bad_node
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.hooks.internals import has_peers, is_capturing

_ROUTINE = ((64, 1), (1024, 64), (math.inf, 512))  # until so many steps, one in so many is looked at
_WARM_UP = 8  # steps in which a device may be compiling or capturing, and gets no routine look
_MOST_WAITING = 16  # steps whose figures are still on a device
_STREAK = 10  # bad steps in a row, after which the weights are to blame
_MEMORY, _DEVIATIONS, _LEAST_RISE, _NORM_FACTOR = 0.05, 4.0, 0.03, 2.5  # all looser than the detectors'
# Unusual steps get a look in 256 steps, and 8 in a burst. Those that are far beyond the margin get 8 more.
_LOOK_COST, _BURST, _FAR = 256, 8, 3.0

_AskBadSteps = Callable[[int | None], Collection[int] | None]


class _BadPass(NamedTuple):
    batches: list[Glimpse]
    operation: Operation | None


class _Waiting(NamedTuple):
    step: Step
    ticket: int
    batches: list[Held]
    bad: _BadPass | None


class Witness(Subscriber):
    """`wait` waits for the device. It is used only at a step that went bad before, or if `may_wait` says so.

    `ask_bad_steps` is given the attempt's first step, if that is known. It gives None while the store opens.
    """

    def __init__(
        self,
        context: CollectorContext,
        gradients: GradientCollector,
        wait: Callable[[], None],
        may_wait: Callable[[], bool],
        ask_bad_steps: _AskBadSteps,
    ) -> None:
        self.guard = context.health.guard("origin")
        self._may_wait = may_wait
        self._ask_bad_steps: _AskBadSteps | None = ask_bad_steps
        self._first: int | None = None
        self._copier, self._tracker, self._gradients = context.copier, context.tracker, gradients
        self._keep, self._wait = context.settings.save_batches and context.settings.store, wait
        self._bad_steps: Collection[int] = ()  # of the attempt before
        self._loss: Callable[[], Tensor | None] | None = None  # of this pass, if it was seen to be finite
        self._bad: _BadPass | None = None
        self._waiting: deque[_Waiting] = deque()
        self._count = self._streak = self._due = self._paid = 0
        self._mean = self._margin = self._norm = math.nan
        self._last_loss: float | None = None
        self._timer = context.tracker.timer
        self._timer.subscribers += (self,)
        gradients.on_doubt = self._after_backward
        self.clear()

    def clear(self) -> None:
        self._batches = Batches()
        self._tracker.loaders.on_batch, self._timer.inputs = self._batches.loaded, None
        self._waiting.clear()

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        batches, inputs, self._timer.inputs = self._batches, self._timer.inputs, None
        batches.passes += 1
        first, only = inputs[0] if type(inputs) is tuple else None, batches.only
        if only is not None and first is not None and only[3] is first:
            batches.matched = only[2]
        elif inputs is not None:
            plain = type(first) is Tensor and len(inputs) == 1 and not first.requires_grad
            if (
                plain
                and only is None
                and not (batches.fetched or batches.used)
                and copiers.on_host(inputs[0])
            ):
                batches.only = (inputs, None, 0, first)
            else:
                self.guard(batches.fed, inputs)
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

    def end_step(self, step: Step, landed: _Waiting | None = None) -> Sequence[Look]:
        """Gives the looks at this step. On a device it gives those at earlier ones, whose figures have `landed`."""
        try:
            if self._ask_bad_steps is not None:
                self._first = step.number if self._first is None else self._first
                self._learn_bad_steps()
            if landed is None and self._copier.sent:
                return self._put_off(step)
            loss, norm = step.loss, 0.0
            if type(loss) is not float:
                loss = _settled(step)
            for part in step.gradient:
                for _, norms in part.reading.norms.pieces:
                    norm = math.hypot(norm, *norms.tolist())
            rise, batches = (loss or 0.0) - self._mean, self._batches
            self._count += 1
            calm = -self._margin <= rise <= self._margin and norm <= _NORM_FACTOR * self._norm
            if not calm or self._count >= self._due or self._bad or landed or batches.fetched or batches.used:
                return self._judge(step, loss, norm, landed or self._take(step))
            self._mean += _MEMORY * rise
            self._margin += _MEMORY * (_DEVIATIONS * abs(rise) + _LEAST_RISE * abs(self._mean) - self._margin)
            self._norm += _MEMORY * ((norm or self._norm) - self._norm)
            batches.only, batches.matched, batches.passes = None, 0, 0
            self._last_loss, self._streak = loss, 0
        except Exception as error:
            self.guard.count(error)
            self.clear()
        return ()

    def landed(self) -> list[Look]:
        self._copier.land()
        waiting, looks = self._waiting, list[Look]()
        while waiting and waiting[0].ticket <= self._copier.landed and not is_capturing():
            looks += self.end_step(waiting[0].step, waiting.popleft())
        if len(waiting) > _MOST_WAITING:  # the oldest stay, since the first bad step is the one that tells
            self._batches.release(waiting.pop().batches)
        return looks

    def _take(self, step: Step) -> _Waiting:
        bad, self._bad = self._bad, None
        return _Waiting(step, self._copier.sent, self._batches.end_step(), bad)

    def _put_off(self, step: Step) -> list[Look]:
        self._waiting.append(self._take(step))
        return self.landed()

    def _judge(self, step: Step, loss: float | None, norm: float, held: _Waiting) -> Sequence[Look]:
        batches, bad = held.batches, held.bad
        self._batches.release(batches)
        value, before, self._last_loss = loss or 0.0, self._last_loss, loss
        nonfinite = bad is not None or not math.isfinite(value + norm)
        self._streak = self._streak + 1 if nonfinite else 0
        unusual = self._streak <= _STREAK if nonfinite else self._is_unusual(value, norm)
        if routine := self._count >= self._due:
            self._due = self._count + next(gap for until, gap in _ROUTINE if self._count < until)
        again = step.number in self._bad_steps
        if self._bad_steps and (later := [one for one in self._bad_steps if one > step.number]):
            self._due = min(self._due, self._count + min(later) - step.number)
        if not (unusual or again or (routine and not nonfinite)):
            return ()
        busy = self._count <= _WARM_UP or (not unusual and bool(step.sampled))
        if busy and not (nonfinite or again):  # a device has enough to do in such a step
            batches = [one for one in batches if all(map(copiers.on_host, one.tensors.values()))]
        seen = bad.batches if bad else self.guard(self._look, batches, unusual) or []
        own, sure = bad is not None or not math.isfinite(value), not self._batches.reads_ahead
        return [Look(step.number, seen, unusual, nonfinite, own, bad and bad.operation, before, sure)]

    def _is_unusual(self, loss: float, norm: float) -> bool:
        """A far value is learned only in part, so that one spike does not hide the next."""
        if math.isnan(self._mean):
            self._mean, self._margin, self._norm = loss, abs(loss) / 2, norm
        margin, most = self._margin or math.inf, _NORM_FACTOR * self._norm or math.inf
        excess = max((loss - self._mean) / margin, norm / most)
        rise = min(loss - self._mean, margin)
        self._mean += _MEMORY * rise
        self._margin += _MEMORY * (_DEVIATIONS * abs(rise) + _LEAST_RISE * abs(self._mean) - self._margin)
        self._norm += _MEMORY * (min(norm or self._norm, most) - self._norm)
        if excess <= 1 or self._paid - self._count > _LOOK_COST * _BURST * (1 + (excess > _FAR)):
            return False
        self._paid = max(self._paid, self._count) + _LOOK_COST
        return True

    def _look(self, batches: list[Held], whole: bool) -> list[Glimpse]:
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
        again = self._tracker.step + 1 in self._bad_steps or (self._bad_steps and self._first is None)
        if not (again or self._may_wait()) or is_capturing() or not copiers.is_readable(loss):
            return None
        number = self._copier.number(loss)
        self._wait()
        self._gradients.doubts = True
        return copiers.settle(number) if self._copier.landed >= self._copier.sent else None

    def _learn_bad_steps(self) -> None:
        if self._ask_bad_steps is not None and (steps := self._ask_bad_steps(self._first)) is not None:
            self._bad_steps, self._due = steps, 0
            if self._first is not None:
                self._ask_bad_steps = None


def _settled(step: Step) -> float | None:
    if step.losses:
        return sum(map(copiers.settle, step.losses.values()))
    return None if step.loss is None else copiers.settle(step.loss)
