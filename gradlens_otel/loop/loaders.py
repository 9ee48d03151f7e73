"""Times the training thread's waits for any DataLoader, and passes its batches on."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import is_grad_enabled

from gradlens_otel.catalog.parts import DATA, EPOCH_START
from gradlens_otel.loop.timer import PartTimer
from gradlens_otel.records import Loader
from gradlens_otel.torch_access.draws import Draws, follow_draws
from gradlens_otel.torch_access.hooks import entries
from gradlens_otel.torch_access.hooks.forward import ForwardHook
from gradlens_otel.torch_access.hooks.internals import no_compile
from gradlens_otel.torch_access.hooks.patches import Patches

_NONE, _ENDED = object(), object()  # in the place of a batch


class Loaders:
    """One that is read without gradients, or after the model has left train mode, is an evaluation's."""

    def __init__(self, timer: PartTimer, hook: ForwardHook) -> None:
        self.latest: Loader | None = None  # of training
        self.epochs = False  # one of training has come to its end
        self.places: Any = None  # in the dataset, of the last batch
        # It gets the batch, its places in the dataset, its iterator's id, and whether it is that one's first.
        self.on_batch: Callable[[Any, Any, int, bool], None] | None = None
        self._draws: dict[int, Draws] = {}
        self.drawing, self._first = Patches(), False
        self._waiting = 0  # the id of what is being waited for. A dataset may read a loader of its own
        self._timer, self._phases, self._hook, self._patches = timer, timer.phases, hook, Patches()

    def attach(self) -> None:
        self._follow(*entries.LOADER_START, starts=True)
        self._follow(*entries.LOADER_BATCH, starts=False)
        follow_draws(self.drawing, self._draws)

    def detach(self) -> None:
        self._patches.undo()
        self.drawing.undo()
        self._draws.clear()

    def end_epoch(self) -> None:
        self.epochs |= is_grad_enabled() and not self._phases.evaluating

    def is_for_training(self) -> bool:
        """Whether a batch that is read now is one to train on.

        A framework declares its evaluations, and may fetch the next batch before it sets train mode again.
        """
        timer, phases = self._timer, self._phases
        if (phases.apart and phases.position.declared) or not is_grad_enabled():
            return False
        return not (timer.finds_evaluation and timer.has_left_training())

    def _follow(self, owner: Any, name: str, starts: bool) -> None:
        def wait(source: Any, /) -> Any:
            batch = _NONE
            try:
                self._begin(source, starts)
                batch = patch.__wrapped__(source)
                return batch
            except StopIteration:
                batch = _ENDED
                self._end_evaluation()
                raise
            finally:
                if self._waiting == id(source):
                    self._end(source, _NONE if starts else batch)

        patch = self._patches.wrap(owner, name, wait)

    @no_compile
    def _begin(self, source: Any, starts: bool) -> None:
        try:
            timer, phases = self._timer, self._phases
            if self._waiting or not timer.active or get_ident() != self._hook.thread:
                return
            if phases.apart and phases.position.declared:
                return
            if not self.is_for_training() and timer.may_be_evaluation():
                return phases.evaluate(timer.finds_evaluation and phases.position.phase != DATA)
            self._waiting, first = id(source), starts or entries.is_first_batch(source)
            self._first = first
            if not starts and (first or self.latest is None):
                self.latest = entries.loader_of(source)
            phases.begin_wait(EPOCH_START if first else DATA)
        except Exception as error:
            self._timer.guard.count(error)

    @no_compile
    def _end(self, source: Any, batch: object) -> None:
        try:
            self._waiting = 0
            self._phases.end_wait()
            if self._timer.hidden:
                self._timer.after_batch()
            if batch is _NONE or self.on_batch is None:
                return
            draws = self._draws.get(id(source)) or Draws(source, self._draws)
            places, draws.last = draws.answered(source) if draws.has_workers else draws.last, None
            found = None if batch is _ENDED else (batch, places)
            if found is None:
                self.epochs = True
            if draws.lags:
                found, draws.next = None if self._first else draws.next, found
            if found is not None:
                self._timer.has_batch, self.places = True, found[1]
                self.on_batch(found[0], found[1], id(source), self._first)
        except Exception as error:
            self._timer.guard.count(error)

    @no_compile
    def _end_evaluation(self) -> None:
        if self._timer.active and get_ident() == self._hook.thread:
            self._phases.evaluate(False)
