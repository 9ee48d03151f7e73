"""Looks at the training thread from outside, once a step is overdue."""

from gradlens_otel.loop.phases import PAUSED, Phases
from gradlens_otel.loop.stopwatch import TRAIN
from gradlens_otel.records import Activity
from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.hooks.forward import ForwardHook
from gradlens_otel.torch_access.prompt import follow_cells, in_later_cell, is_idle
from gradlens_otel.torch_access.stacks import location_in, stack_of

_OVERDUE = 0.25  # share of the stall limit after which we look for other signs of life
_COMPILER = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


class Liveness:
    """Updates and forward passes are progress too, so a long validation that nobody declared is no stall."""

    def __init__(self, phases: Phases, hook: ForwardHook, copier: HostCopier) -> None:
        self._phases, self._copier = phases, copier
        self._hook = hook
        self._moved = 0.0
        self._last_seen: object = None
        follow_cells()

    def activity(self, now: float, stall_limit: float) -> Activity:
        position = self._phases.position
        if (
            (since := self._copier.waiting_since) is not None
            and self._phases.started
            and position.phase != PAUSED
        ):
            self._moved = max(self._moved, since)
            if now - since >= _OVERDUE * stall_limit:  # what the host has queued since is no progress
                return Activity(TRAIN, False, since, location_in(stack_of(self._hook.thread)))
        # A loop that skips every batch makes training passes too, so those only earn it a declared phase's time.
        training = now - self._hook.last_training_call < _OVERDUE * stall_limit
        if not training:
            self._moved = max(self._moved, self._hook.last_other_call, self._hook.last_training_call)
        stepped = max(self._phases.progress, self._hook.last_update)
        progress = max(stepped, self._moved)
        if position.phase == PAUSED or now - progress < _OVERDUE * stall_limit:
            return Activity(position.phase, position.declared, progress)
        frames = stack_of(self._hook.thread)
        if in_later_cell(self._hook.thread, stepped) or is_idle(self._hook.thread, frames):
            return Activity(PAUSED, True, progress)
        compiling = any(frame.f_globals.get("__name__") in _COMPILER for frame in frames)
        if not compiling:
            self._hook.attach()  # the training thread takes it off at its next step
        # Compiled code calls no hook, but it shows as new places inside a module's call.
        inside = any(frame.f_code.co_name == "_call_impl" for frame in frames)
        seen = [(id(frame.f_code), frame.f_lasti) for frame in frames] if inside else None
        if compiling:
            seen = _COMPILER  # type: ignore[assignment]
        if seen != self._last_seen and (self._hook.compiled or _COMPILER in (seen, self._last_seen)):
            progress = self._moved = now
        self._last_seen = seen
        declared = position.declared or compiling or training
        return Activity(position.phase, declared, progress, location_in(frames))
