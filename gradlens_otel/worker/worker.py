"""The worker thread, and the snapshots that readers get."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np
import numpy.ma
import torch

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric, State
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.step import Step
from gradlens_otel.config import Settings
from gradlens_otel.guard import Health
from gradlens_otel.records import NO_VERDICT, Failure, Identity, Incident, Series, Snapshot, Update
from gradlens_otel.worker.analysis import Analysis, Item
from gradlens_otel.worker.gradient import assemble
from gradlens_otel.worker.inbox import Inbox, emptied
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.series import status
from gradlens_otel.worker.series.incidents import log_incident
from gradlens_otel.worker.series.progress import Totals, total_series
from gradlens_otel.worker.shards import Shards
from gradlens_otel.worker.storing.feeder import StoreFeeder
from gradlens_otel.worker.untimed import Untimed

T = TypeVar("T")

INTERVAL = 0.25  # seconds between two looks at the queue; steps are cheaper in batches
WAIT_FOR_RANKS = 1.9
WAIT_FOR_VERDICT = 1.0  # in log(), for callbacks
LONGEST_WAIT = 4.0  # for the worker, in a getter or in close()
STOP_SECONDS = 60.0  # after SIGTERM, for which a program may go on making steps and still be stopping


class Worker:
    """Whoever holds the lock works off the queue: the worker as a rule, and an output that wants the latest.

    The user's threads ask the worker instead, since an interrupt could leave them with the lock and half a step.
    """

    def __init__(
        self,
        analysis: Analysis,
        live_detection: LiveDetection,
        feeder: StoreFeeder,
        totals: Totals,
        inbox: Inbox,
        loop: Callable[[], LoopState],
        phase_seconds: Callable[[float], dict[str, float]],
        poll: Callable[[], bool],
        settings: Settings,
        identity: Identity,
        health: Health,
        publish: Callable[[Update], None],
        started: float,
    ) -> None:
        self._analysis, self._live_detection, self._feeder = analysis, live_detection, feeder
        self._totals, self._loop, self._publish = totals, loop, publish
        self._phase_seconds, self._poll, self._untimed = phase_seconds, poll, Untimed()
        self._identity = identity
        self._total_steps = settings.total_steps
        self._health = health
        self._guard = health.guard("pipeline", background=True)
        self._lock = threading.RLock()
        self.inbox, self._jobs = inbox, inbox.jobs
        self._behind = False  # a job was given up on, and the worker has not come to it yet
        self._shards = Shards(loop().names, identity, health)
        self.started = self._heartbeat = started
        self.ended: float | None = None
        self._stopping = self._for_now = False
        self._stopped_at = float("inf")
        self._forked = False
        self._thread = threading.Thread(target=self._work, name="gradlens-worker", daemon=True)

    def start(self) -> None:
        if (store_thread := self._feeder.store_thread) is not None:
            store_thread.start()
        self._thread.start()

    def note_stop(self) -> None:
        if self._live_detection.state == "running":
            self._stopped_at = time.monotonic()
        self._enter("stopped", None)
        self.inbox.wake()

    def end(
        self, state: State, failure: Failure | None = None, for_now: bool = False, overrules: bool = False
    ) -> None:
        """Stop the clocks. Safe in a finalizer, since it takes no lock."""
        self._for_now |= overrules
        self._enter(state, failure)
        self._for_now = for_now and self._live_detection.state == state
        self.ended = self.ended or time.monotonic()

    def stop(self) -> None:
        deadline = time.monotonic() + LONGEST_WAIT
        try:
            self.read(lambda: self._guard(self._live_detection.follow_files, afresh=True))
        finally:
            self._stopping = True
            self._jobs.put(None)
            self._live_detection.files.stop()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        self._shards.stop(max(0.0, deadline - time.monotonic()))

    def store_last(self) -> None:
        """Hand the store its last batch, with the run's final state."""
        if (store_thread := self._feeder.store_thread) is not None:
            try:
                with self._draining(0.5) as ours:
                    if ours:
                        ended = self.ended or time.monotonic()
                        self._guard(self._feeder.flush, ended, self._live_detection.rank_status(), final=True)
            finally:
                store_thread.end()

    def store_now(self, patience: float) -> None:
        """Wait until all that was handed over is in the store, but no longer than `patience` seconds."""
        deadline, store_thread = time.monotonic() + patience, self._feeder.store_thread

        def flush() -> None:
            while time.monotonic() < deadline:
                with self._draining(patience) as ours:
                    if ours and not self._has_waiting():
                        self._live_detection.follow_files(afresh=True)
                        return self._feeder.flush(time.monotonic(), self._live_detection.rank_status())
                self._shards.hurry()
                time.sleep(0.001)

        if store_thread is None or not store_thread.working or self._stopping or not self._thread.is_alive():
            return
        if self._ask(flush, patience):
            store_thread.written.wait(max(0.0, deadline - time.monotonic()))

    def after_fork(self) -> None:
        self._forked = True

    def read(self, getter: Callable[[], T]) -> T:
        """Call `getter` once the steps logged so far are worked off, or the wait for that has run out."""
        if self._forked:
            return getter()
        if self._stopping or self._thread is threading.current_thread() or not self._thread.is_alive():
            return self._read(getter)
        answer = self._ask(lambda: self._read(getter), LONGEST_WAIT + 0.2)
        return answer[0] if answer else getter()

    def catch_up(self) -> None:
        """Have the queued steps judged now. The training thread may call this."""
        if not self._behind:
            self._ask(self._work_off, WAIT_FOR_VERDICT)

    def snapshot(self) -> Snapshot:
        series: dict[Metric, Series] = {}
        incidents: list[Incident] = []
        verdict, redacted = NO_VERDICT, {NO_VERDICT.detail: NO_VERDICT.detail}
        with self._draining(0.5) as ours:
            now = time.monotonic()
            if ours:  # otherwise those figures are absent, not old
                series = self._guard(self._analysis.series, now) or {}
                incidents = self._guard(self._live_detection.detection.incidents) or []
                verdict = self._guard(self._live_detection.verdict) or verdict
                redacted |= self._guard(self._live_detection.redacted, incidents, verdict) or {}
            state = self._live_detection.state
            series |= total_series(self._totals, self.inbox.totals)
        if self._analysis.samples:  # an output may ask while the outputs are still being made
            self._send(with_changes=False)
        series[catalog.ENGINE_INFO] = {(self._loop().engine,): 1}
        who = (self._identity, str(torch.__version__), self._live_detection.detection.training)
        series |= status.run_series(*who, state, self.started, self._heartbeat)
        series |= status.verdict_series(verdict)
        series |= status.phase_series(self._loop().position.phase, self._phase_seconds(self.ended or now))
        series |= status.health_series(self._health)
        if self._total_steps is not None:
            series[catalog.PLANNED_STEPS] = {(): self._total_steps}
        series[catalog.DROPPED] = {(): self.inbox.dropped}
        return Snapshot(state, series, tuple(incidents), verdict, redacted)

    def _enter(self, state: State, failure: Failure | None) -> None:
        """The first end is the one that counts."""
        if self._live_detection.state == "running" or (self._for_now and state == "failed"):
            self._live_detection.failure, self._live_detection.state = failure, state

    def _take_back_stop(self) -> None:
        """A program that handles SIGTERM and trains on is running, and its later death must not pass for a stop."""
        if (
            self._live_detection.state == "stopped"
            and self._live_detection.last_step_time > self._stopped_at + STOP_SECONDS
        ):
            self._live_detection.state = "running"

    def _ask(self, work: Callable[[], T], patience: float) -> list[T]:
        """Have the worker do `work`. Gives its result, or nothing if that failed or took too long."""
        answers: SimpleQueue[list[T]] = SimpleQueue()

        def job() -> None:
            answer = []
            try:
                answer.append(work())
            finally:
                answers.put(answer)

        deadline = time.monotonic() + patience
        self._jobs.put(job)
        while self._poll() and answers.empty() and time.monotonic() < deadline:
            with suppress(Empty):
                return answers.get(timeout=0.001)
        try:
            return answers.get(timeout=max(0.0, deadline - time.monotonic()))
        except Empty:
            self._behind = True
            return []

    def _has_waiting(self) -> bool:
        return bool(len(self.inbox) or len(self._shards) or len(self._untimed) or self._analysis.held)

    def _work_off(self) -> None:
        with self._draining(WAIT_FOR_VERDICT):
            pass

    def _read(self, getter: Callable[[], T]) -> T:
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            with self._draining(LONGEST_WAIT - waited, give_up=waited >= WAIT_FOR_RANKS) as ours:
                if not ours or not self._has_waiting() or waited >= LONGEST_WAIT:
                    result = getter()
                    break
            self._shards.hurry()
            time.sleep(0.001)  # for a device, or for other ranks
        self._send()
        return result

    @contextmanager
    def _draining(self, patience: float, give_up: bool = False) -> Iterator[bool]:
        if not self._lock.acquire(timeout=max(0.0, patience)):
            yield False
            return
        try:
            with self._guard.charged(), np.errstate(all="ignore"):  # NaN and overflow are figures here
                self._drain(give_up)
                yield True
        finally:
            self._lock.release()

    def _drain(self, give_up: bool) -> None:
        items: list[Item] = []
        for step in self.inbox.take():
            gradient = self._guard(assemble, step.gradient) if type(step) is Step else None
            if type(step) is Step and gradient and step.gradient[0].discarded and gradient.is_finite():
                continue
            if type(step) is Step and self._identity.world_size > 1:
                self._shards.comparisons.follow(step)
            if len(self._shards) or (gradient is not None and gradient.reading.sharding.ranks):
                self._shards.put(step, gradient)
            else:
                items.append((step, gradient))
        items += self._shards.take(give_up)
        self._analysis.add(self._untimed.passed(items, give_up or self._stopping), at_once=give_up)

    def _work(self) -> None:
        interval = min(INTERVAL, self._live_detection.detection.stall_limit / 8)
        uneven = itertools.cycle((0.61, 1.13, 0.83, 1.37, 1.07))  # or they could fall in with the steps
        while not self._stopping:
            try:
                with self._draining(LONGEST_WAIT) as ours:
                    if ours:
                        if self.ended is None and not self._stopping:
                            self._take_back_stop()
                            self._analysis.tick(time.monotonic())
                        if not self._stopping:
                            self._guard(
                                self._feeder.flush_if_due,
                                time.monotonic(),
                                self._live_detection.rank_status(),
                            )
                        self._heartbeat = time.time()
                self._send()
            except Exception as error:
                self._guard.count(error)
            self._do_jobs(time.monotonic() + interval * next(uneven))

    def _do_jobs(self, until: float) -> None:
        with suppress(Empty):
            while (left := until - time.monotonic()) > 0 and (job := self._jobs.get(timeout=left)):
                try:
                    job()
                    self._send()
                except Exception as error:
                    self._guard.count(error)
                self._behind = False

    def _send(self, with_changes: bool = True) -> None:
        changes = list(emptied(self._live_detection.changes)) if with_changes else []
        self._guard(self._publish, Update(list(emptied(self._analysis.samples)), changes))
        for change in changes:
            self._guard(log_incident, change, self._identity.rank)
