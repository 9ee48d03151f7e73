"""Turns the files that the training thread saves into one monitor's checkpoints."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from gradlens_otel.catalog.parts import CHECKPOINT
from gradlens_otel.checkpoints.file_watch import CheckpointFiles
from gradlens_otel.collectors.recorder import StepRecorder
from gradlens_otel.guard import Guard
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.records import Holds
from gradlens_otel.redaction import without_secrets
from gradlens_otel.saving import calls
from gradlens_otel.saving.contents import has_optimizer, has_weights
from gradlens_otel.saving.libraries import Save, path_in

_RENAMABLE = 20  # of the latest checkpoints


@dataclass
class _Noted:
    time: float  # by which the worker knows it
    step: int
    path: str
    holds: Holds
    written: bool = False
    upload: Future[Any] | None = None  # of a save in the background


class Saves(Subscriber):
    """A script may save its weights, its optimizer and more to a file each, and be killed between two.

    So a step's files count once there are as many as last time, or the loop goes on. `keep` is then called with
    the number of checkpoints so far, and `before` as each save begins.
    """

    listening = False

    def __init__(
        self,
        tracker: StepTracker,
        recorder: StepRecorder,
        files: CheckpointFiles,
        before: Callable[[], object],
        keep: Callable[[int], object],
        guard: Guard,
    ) -> None:
        self._count = 0  # of checkpoints that were written
        self._tracker, self._recorder, self._files = tracker, recorder, files
        self._before, self._keep, self._guard = before, keep, guard
        self._noted: deque[_Noted] = deque(maxlen=_RENAMABLE)
        self._automatic, self._silent = True, False
        self._step = self._saved_files = 0  # the last step at which a file was saved, and how many were
        self._expected_files: int | None = None
        self._with_optimizer = False  # one of them holds an optimizer's state, and no weights
        self._failed = False  # the last save did

    def add(self, path: object) -> None:
        """The user names their checkpoints, so from now on no other is noted."""
        text = os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else str(path)
        step = self._recorder.step_of_weights
        seen = self._of_step(step) if self._automatic else []
        self.overrule()
        noted = next((one for one in seen if one.path == text), seen[-1] if seen else None)
        if noted is None:
            noted = self._note(step, text, "unknown")
        elif noted.path != text:
            noted.path, noted.holds = text, "unknown"
        self._revise([one for one in seen if not one.written and one.upload is None and one is not noted])
        if noted.upload is None or noted.upload.done():
            self._revise([noted])

    def overrule(self) -> None:
        self._automatic = self.listening = False

    def fall_silent(self) -> None:
        """It only sets flags, so a finalizer or a forked child may call it."""
        self._silent, self.listening = True, False

    def saving(self, save: Save, call: Callable[[], Any]) -> Any:
        tracker = self._tracker
        ours = not self._silent and threading.get_ident() == tracker.hook.thread
        if not ours or not (step := self._recorder.step_of_weights) or not self._is_to_a_file(save):
            return call()
        roots = list(tracker.layout.roots.values())
        weights = save.content is None or self._guard(has_weights, save.content, roots)
        resumable = self._guard(has_optimizer, save.content) if save.resumable is None else save.resumable
        if weights or resumable:
            self._guard(self._before)
        if not self._automatic:
            return call()
        undeclared = (weights or resumable) and not tracker.phases.position.declared
        phase = tracker.phases.enter(CHECKPOINT) if undeclared else None
        try:
            self._failed, self._recorder.counters.saving = True, step if weights or resumable else 0
            result = call()
            self._failed = False
            self._guard(self._saved, save, result, step, bool(weights), bool(resumable))
        finally:
            self._recorder.counters.saving = 0
            if phase is not None:
                tracker.phases.leave(phase)
        return result

    def renamed(self, old: str, new: str) -> None:
        if self._noted and not self._silent:
            self._guard(self._rename, old, new)

    def gradients_ready(self, *_: object) -> None:
        self.after_engine_step()

    def after_engine_step(self) -> None:
        if self.listening:
            self._guard(self._complete)

    def close(self) -> None:
        calls.stop_listening(self)
        for noted in list(self._noted):  # a future tells its waiters before its callbacks
            if noted.upload is not None and noted.upload.done():
                self._uploaded(noted)
        if self.listening and not self._failed and self._saved_files >= (self._expected_files or 0):
            self._complete()

    @staticmethod
    def _is_to_a_file(save: Save) -> bool:
        return save.path is None or bool(path_in(save.path))

    def _saved(self, save: Save, result: Any, step: int, weights: bool, resumable: bool) -> None:
        path = path_in(result if save.path is None else save.path)
        if path is None or not (save.whole or os.path.exists(path)):  # a member of an archive has a name too
            return
        if step != self._step:
            self.after_engine_step()
            self._expected_files = self._saved_files if self._of_step(self._step) else self._expected_files
            self._step, self._saved_files, self._with_optimizer = step, 0, False
        self._saved_files += 1
        if weights:
            noted = self._note(step, path, "state" if resumable else "weights")
            if isinstance(upload := getattr(result, "upload_completion", result), Future):
                noted.upload = upload
                upload.add_done_callback(lambda _: self._guard(self._uploaded, noted))
            elif save.whole or (resumable and self._expected_files is None):
                self._revise([noted])
        self._with_optimizer |= resumable and not weights
        self.listening = True
        if self._saved_files >= (self._expected_files or math.inf):
            self._complete()

    def _complete(self) -> None:
        self.listening = False
        files = [one for one in self._of_step(self._step) if one.upload is None]
        if files and self._with_optimizer and all(one.holds == "weights" for one in files):
            files[0].holds, files[0].written = "state", False
        self._revise([one for one in files if not one.written])

    def _uploaded(self, noted: _Noted) -> None:
        upload = noted.upload
        if upload is not None and not (noted.written or upload.cancelled() or upload.exception()):
            self._revise([noted])

    def _rename(self, old: str, new: str) -> None:
        old, moved = os.path.abspath(old), []
        for noted in list(self._noted):
            place = os.path.abspath(noted.path)
            if place == old or place.startswith(old + os.sep):
                noted.path = os.path.normpath(new + place[len(old) :])
                moved.append(noted)
        for noted in moved:
            self._forget_others_at(noted)
            self._tell(noted)
        if any(one.written for one in moved):
            self._keep(self._count)

    def _of_step(self, step: int) -> list[_Noted]:
        return [one for one in self._noted if one.step == step]

    def _note(self, step: int, path: str, holds: Holds) -> _Noted:
        # A checkpoint is known by its time, which so must rise even if the clock is set back.
        now = max(time.time(), math.nextafter(self._noted[-1].time if self._noted else 0, math.inf))
        self._noted.append(noted := _Noted(now, step, path, holds))
        self._forget_others_at(noted)
        self._recorder.checkpoint(_shown(path), now)
        return noted

    def _forget_others_at(self, noted: _Noted) -> None:
        for other in [one for one in self._noted if one.path == noted.path and one is not noted]:
            self._noted.remove(other)

    def _revise(self, written: list[_Noted]) -> None:
        for noted in written:
            self._count += not noted.written
            noted.written = True
            self._tell(noted)
        if written:
            self._keep(self._count)

    def _tell(self, noted: _Noted) -> None:
        if noted.written:
            self._files.follow(noted.path, noted.time)
        self._recorder.revise(noted.time, _shown(noted.path), noted.holds, noted.written)


def _shown(path: str) -> str:
    return without_secrets(path) if "://" in path else path
