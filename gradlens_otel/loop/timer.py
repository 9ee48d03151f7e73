"""Marks where a step's forward pass, backward pass and update begin and end, and finds evaluation."""

import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from gradlens_otel.catalog.parts import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER
from gradlens_otel.guard import Guard
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.loop.phases import Phases
from gradlens_otel.loop.stopwatch import Book, Stopwatch
from gradlens_otel.torch_access.hooks import entries
from gradlens_otel.torch_access.hooks.forward import ForwardHook
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_OPTIMIZER_STEP
from gradlens_otel.torch_access.hooks.internals import (
    compiler_has_run,
    current_backward,
    dispatch_modes,
    is_transformed,
    never_compiled_alone,
    no_compile,
)
from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.pauses import Pauses
from gradlens_otel.torch_access.waits import Waits

_HABIT = 3  # steps in a row that seem to hold an evaluation, after which that is part of the step


class PartTimer:
    """Forward lasts from the model's first call with gradients to the start of backward, and so holds the loss.

    A pass without gradients, of a model that has left train mode, begins an evaluation. The next sign of training
    ends it. What torch calls catches its own errors, since a call through the guard would cost more than a mark.
    """

    def __init__(self, hook: ForwardHook, guard: Guard, of_phases: Guard, now: float) -> None:
        self._next_call = entries.NextCall(self._module_called)
        self.pauses, self.waits = Pauses(self._next_call.on_compile, self._compiled_called), Waits(guard)
        self.stopwatch = Stopwatch(self.pauses, self.waits, guard)
        self.phases = Phases(self.stopwatch, of_phases, now)
        self.active = False
        self.finds_evaluation = True  # unless a framework declares its own
        self.rolls_out = False  # so a pass without gradients is acting, and not evaluating
        self.subscribers: tuple[Subscriber, ...] = ()  # to `backward_begins`
        self.on_input: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None
        # Of the model's first call, until backward begins. Keywords cost more, so a loader's batch stands for them.
        self.inputs: tuple[Any, ...] | dict[Any, Any] | None = None
        self.has_batch = False  # from a loader, in this step
        self._hook, self.guard, self._patches = hook, guard, Patches()
        self._updating: list[int] = []  # the optimizers that are in a step, the outermost first
        self._in_train_mode = False  # when it last trained
        self._idle_mode: bool | None = None  # of the last call that was no training
        self._evaluated = False
        self._hooked = False  # the hook, and not the entry to compiled code, showed the last forward pass
        self._evaluated_in_row = 0
        self._first: Callable[[], nn.Module | None] = lambda: None  # with which the last forward pass began
        self.hidden = False  # compiled code has made the hook leave

    def attach(self) -> None:
        self.active, self._in_train_mode = True, self._is_any_training()
        self.pauses.attach()
        self._next_call.open()
        if compiler_has_run():
            self._next_call.on_compile(False)
        BEFORE_OPTIMIZER_STEP.add(self.begin_update)
        self.follow_backward(self._patches, *entries.BACKWARD_PASS)

    def detach(self) -> None:
        self.active = False
        self._next_call.close()
        BEFORE_OPTIMIZER_STEP.remove(self.begin_update)
        self._patches.undo()
        self.pauses.detach()
        if get_ident() == self._hook.thread:
            self.phases.evaluate(False)

    def follow_backward(self, patches: Patches, owner: Any, name: str) -> None:
        """Time a function that runs a backward pass from its first argument."""

        def run(*args: Any, **kwargs: Any) -> Any:
            if (resumed := self._begin_backward(args)) is None:
                return patch.__wrapped__(*args, **kwargs)
            try:
                return patch.__wrapped__(*args, **kwargs)
            finally:
                self._end_backward(resumed)

        patch = patches.wrap(owner, name, run)

    def may_be_evaluation(self) -> bool:
        """Call when the loop does something that looks like one."""
        self._evaluated = True
        return self._evaluated_in_row < _HABIT or not self.finds_evaluation

    def has_left_training(self) -> bool:
        if (module := self._first()) is not None and module.training:
            return False
        return self._in_train_mode and not self._is_any_training()

    @no_compile
    def begin_update(self, optimizer: object, *_: object) -> None:
        try:
            if self.active and get_ident() == self._hook.thread and current_backward() == -1:
                if not self._updating:
                    self.stopwatch.mark(OPTIMIZER, OTHER if self.stopwatch.part == FORWARD else None)
                self._updating.append(id(optimizer))
        except Exception as error:
            self.guard.count(error)

    def end_update(self, optimizer: object) -> None:
        try:
            if id(optimizer) in self._updating:
                while self._updating.pop() != id(optimizer):  # an inner one has raised
                    pass
                if not self._updating:
                    self.stopwatch.mark(OTHER, OPTIMIZER if self.stopwatch.part == FORWARD else None)
        except Exception as error:
            self.guard.count(error)

    def end_step(self) -> Book | None:
        """Gives its times, or None for the first."""
        self._evaluated_in_row = self._evaluated_in_row + 1 if self._evaluated else 0
        self._evaluated, self._idle_mode, self._updating = False, None, []
        self.inputs, self.has_batch = None, False
        if self.active:
            if not self.pauses.follows_compiler:
                self.guard(self.pauses.follow_compiler)
            if not self._next_call.is_set():
                self._next_call.set()
        return self.phases.step()

    def after_batch(self) -> None:
        self.hidden = False
        if self._next_call.wanted:
            self._next_call.set()

    def _is_any_training(self) -> bool:
        """Python swallows an interrupt that comes while it closes an unfinished generator, so this has none."""
        return True in [root.training for root in self._hook.layout.roots.values()]

    @never_compiled_alone
    def _module_called(self, module: nn.Module, args: Any) -> None:
        try:
            if is_dynamo_compiling() or (module.training is self._idle_mode and not is_grad_enabled()):
                return
            if not self.active:
                self._next_call.lift()
            elif module is self._first():
                self._model_called(module.training, True, args)
            elif id(module) in self._hook.layout.modules:
                self._first = weakref.ref(module) if module.training and is_grad_enabled() else self._first
                self._model_called(module.training, True, args)
        except Exception as error:
            self.guard.count(error)

    def _compiled_called(self) -> None:
        try:
            self._next_call.hide()
            self.hidden = True
            if self._next_call.wanted and self.active and self.phases.position.phase != DATA:
                self._model_called(self._is_any_training(), False)
        except Exception as error:
            self.guard.count(error)

    def _model_called(self, training: bool, surely: bool, args: tuple[Any, ...] = ()) -> None:
        """Compiled code is not `surely` the model: it may be an optimizer's."""
        if (
            get_ident() != self._hook.thread
            or current_backward() != -1
            or (dispatch_modes() and is_transformed())
        ):
            return
        left = not training and self.has_left_training()
        if is_grad_enabled() and not left:
            self._next_call.wanted = False
            self._next_call.hide()
            self._hooked, self._in_train_mode = surely, training or self._is_any_training()
            if self.phases.evaluating:
                self.phases.evaluate(False)
            self.stopwatch.mark(FORWARD)
            if self.on_input is not None:
                self.guard(self.on_input, *entries.call_arguments())
            if entries.is_mapped():
                self.inputs = None
            elif args:
                self.inputs = args
            elif not self.has_batch:
                args, named = entries.call_arguments()
                if not (args and isinstance(args[0], Optimizer)):
                    self.inputs = dict(enumerate(args)) | named
        elif not is_grad_enabled():
            self._idle_mode = training
            if left and self.finds_evaluation and not self.rolls_out and self.may_be_evaluation():
                self.phases.evaluate(True)
            if surely and self.stopwatch.part == OPTIMIZER:  # in a closure
                self.stopwatch.mark(OTHER)

    @no_compile
    def _begin_backward(self, args: tuple[Any, ...]) -> str | None:
        """Gives the part that follows it, or None for a pass that is not the loop's."""
        try:
            ours = self.active and get_ident() == self._hook.thread and current_backward() == -1
            if not ours or self.stopwatch.part == BACKWARD or (dispatch_modes() and is_transformed()):
                return None
            part = self.stopwatch.part
            if self.phases.evaluating:
                self.phases.evaluate(False)
            if part != FORWARD:
                self._in_train_mode = self._is_any_training()
            self.stopwatch.mark(BACKWARD)
            for one in self.subscribers:
                if one.listening and args:
                    one.backward_begins(args[0] if isinstance(args[0], tuple | list) else args[:1])
            creates_graph = len(args) > 3 and args[3] is True  # so the loss is still being made
            if part == FORWARD and creates_graph:
                return FORWARD
            return OPTIMIZER if self._updating else OTHER
        except Exception as error:
            self.guard.count(error)
            return None

    @no_compile
    def _end_backward(self, resumed: str) -> None:
        try:
            self.stopwatch.mark(resumed)
            if resumed != FORWARD and self.active and self.phases.started:
                self._idle_mode, self._next_call.wanted = None, True
                if self._hooked:  # otherwise this may be inside a compiled function
                    self._next_call.set()
        except Exception as error:
            self.guard.count(error)
