"""`watch` and `Monitor`: all that a training loop calls."""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat, SupportsInt, TypeVar

from torch import Tensor, nn

from gradlens_otel.catalog import LAYER_DEAD_UNITS
from gradlens_otel.catalog.parts import DATA
from gradlens_otel.collectors.gradients.clipping import Clipper
from gradlens_otel.collectors.signals.blame import Blame
from gradlens_otel.collectors.signals.deep import KINDS, Deep
from gradlens_otel.config import load_settings, suggestion
from gradlens_otel.diagnosis.explanation import Explanations
from gradlens_otel.diagnosis.timing import TimeReport
from gradlens_otel.loop.phases import PAUSED
from gradlens_otel.records import NO_VERDICT, Incident, StopTraining
from gradlens_otel.session import Session
from gradlens_otel.torch_access.hooks.internals import no_compile
from gradlens_otel.torch_access.model.layout import roots_of
from gradlens_otel.tracked import Tracked
from gradlens_otel.worker.inbox import emptied
from gradlens_otel.worker.series.history import History
from gradlens_otel.worker.worker import LONGEST_WAIT

T = TypeVar("T")
Callback = TypeVar("Callback", bound=Callable[[Incident], object])
Statistic = TypeVar("Statistic", bound=Callable[[Tensor], object])


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    *,
    optimizer: object = None,
    scaler: object = None,
    **settings: Any,
) -> "Monitor":
    """Start monitoring a module, or a dict of modules whose keys prefix their layers' names.

    The optimizers and the GradScaler are found. `optimizer`, which may be a list, and `scaler` overrule that.
    docs/settings.md lists the settings, of which the usual ones are `run`, `host` and `port`. A wrong argument
    raises here; later, nothing raises into training.
    """
    return Monitor(model, optimizer=optimizer, scaler=scaler, **settings)


class Monitor:
    """Watches one model's training. Make one with `watch`."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        *,
        optimizer: object = None,
        scaler: object = None,
        **settings: Any,
    ) -> None:
        roots, chosen = roots_of(model), load_settings(settings)
        self._session = session = Session(roots, optimizer, scaler, chosen) if chosen.enabled else None
        self._callbacks: list[Callable[[Incident], object]] = []
        self._clipper = Clipper(roots)
        self._paused = False
        self._last_logged = 0
        if session is not None:
            weakref.finalize(self, session.abandon).atexit = False
            if self.url is not None:
                with suppress(OSError, ValueError):
                    print(f"gradlens-otel: run {session.identity.run} is at {self.url}", file=sys.stderr)

    @property
    def url(self) -> str | None:
        """The endpoint's address, such as `http://127.0.0.1:19640`; None if there is none."""
        return None if self._session is None else self._session.exporters.url

    @property
    def directory(self) -> Path | None:
        """The stored run's folder, for `open_run`; None if the run is not being stored."""
        if self._session is None or (store_thread := self._session.store) is None:
            return None
        if not store_thread.opened.is_set():
            store_thread.opened.wait(LONGEST_WAIT)
        return None if store_thread.place is None else store_thread.place[0].parent

    @no_compile
    def log(
        self,
        loss: SupportsFloat | Mapping[str, SupportsFloat] | None,
        metrics: Mapping[str, SupportsFloat] | None = None,
        *,
        samples: SupportsFloat | None = None,
        tokens: SupportsFloat | None = None,
        step: SupportsInt | None = None,
    ) -> None:
        """End a step. Values are numbers or one-element tensors, and no device is waited for.

        `loss` may be a dict of named losses. Steps count from 1, or from a known checkpoint that was loaded
        after `watch`. Any other resumed run passes `step`, and later calls count on from there.
        """
        session = self._session
        if session is None or not session.live:
            return
        recorder, tracker = session.recorder, session.tracker
        tracker.step += 1
        if step is not None:
            recorder.renumber(step)
        if not session.begun:
            session.guard(session.begin, step)
        if not self._paused:
            self._last_logged = tracker.step
            if recorder.guard(recorder.log, loss, metrics, samples, tokens):
                session.guard(session.worker.catch_up)
        if session.requests.incidents:
            self._call_back(session)

    @no_compile
    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Note figures that belong to no training step, such as a held-out loss or an episode's return.

        They are filed under the step last logged. No step ends.
        """
        if (session := self._session) is not None and session.live:
            session.recorder.guard(session.recorder.log_metrics, metrics)

    def get_stats(self) -> dict[str, Any]:
        """The figures of the step just logged. On a GPU this waits for that step, which `log` never does."""
        if (session := self._session) is None:
            return History().stats(0) | {"dead_units": {}}

        def stats(step: int = self._last_logged) -> dict[str, Any]:
            found = session.history.stats(step) | {"dead_units": session.layers.latest(LAYER_DEAD_UNITS)}
            deep = {name: layers.as_dict() for name, layers in session.layers.statistics.items()}
            return found | {"statistics": deep} if deep else found

        return session.worker.read(stats)

    def get_history(self) -> dict[str, list[Any]]:
        """Lists with an entry for each of the latest steps: 10,000, or fewer for a model with many tensors."""
        if self._session is None:
            return History().lists()
        return self._session.worker.read(self._session.history.copy).lists()

    def incidents(self) -> list[Incident]:
        """The run's incidents, oldest first."""
        if self._session is None:
            return []
        return self._session.worker.read(self._session.live_detection.incidents)

    def explain(self, layer: str | None = None) -> Explanations:
        """The verdict, and each incident above `info` with its evidence, cause and remedy. Print the result.

        With `layer`, it tells why that layer's gradient is near zero. That is measured in the step after the call.
        """
        if (session := self._session) is None:
            return Explanations()
        if layer is None:
            found = session.worker.read(lambda: session.guard(session.explain))
        elif layer in (layers := session.recorder.state().names.layers):
            session.recorder.sampler.signal(Blame, "explain(layer)")
            found = session.worker.read(lambda: session.live_detection.explainer.of_layer(layer))
        else:
            raise ValueError(
                f"explain(): no layer with parameters is called {layer!r}. {suggestion(layer, layers)}"
            )
        session.recorder.sample_next()
        return Explanations(verdict=NO_VERDICT) if found is None else found

    def timing(self) -> TimeReport:
        """Where this process's time has gone, with the bottleneck and advice. Print the result."""
        if (session := self._session) is None:
            return TimeReport()
        return session.worker.read(lambda: session.guard(session.timing)) or TimeReport()

    def metric(self, kind: str) -> Callable[[Statistic], Statistic]:
        """A decorator that adds a statistic to the deep ones, and turns those on for all layers if they are off.

        `kind` is `input`, `output`, `weight`, `gradient` or `output_gradient`. The function gets a copy of that
        tensor, and gives a number, a one-element tensor, or a dict of those.
        """
        if kind not in KINDS:
            raise ValueError(
                f"metric() takes one of {', '.join(KINDS)}, as in @monitor.metric('output'), not {kind!r}."
            )

        def register(statistic: Statistic) -> Statistic:
            if not callable(statistic):
                raise TypeError(f"metric() needs a function, not a {type(statistic).__name__}.")
            if (session := self._session) is not None and session.live:
                recorder = session.recorder
                recorder.sampler.signal(Deep, "metric()").add_statistic(
                    session.tracker.layout, kind, statistic
                )
                recorder.sample_next()
            return statistic

        return register

    def on_incident(self, callback: Callback) -> Callback:
        """Have `log` call `callback(incident)` when one opens or becomes graver. It works as a decorator.

        It runs on this rank only, so it must join no collective. Only `StopTraining` comes out of it.
        """
        if not callable(callback):
            raise TypeError(f"on_incident() needs a function, not a {type(callback).__name__}.")
        if self._session is not None and not self._callbacks:
            self._session.requests.incidents = deque(maxlen=1000)
        self._callbacks.append(callback)
        return callback

    def rebaseline(self) -> None:
        """Declare a planned change, such as a new data mix: open incidents end, and baselines start again."""
        if self._session is not None and self._session.live:
            self._session.rebaseline()

    def checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Note that the step last logged was saved to `path`, so that incidents can name a healthy one.

        The usual ways of saving are seen without it. Call it for any other, once the file or folder is written.
        From then on, only what you name is a checkpoint.
        """
        if self._session is not None and self._session.live:
            self._session.guard(self._session.saves.add, path)

    def mark(self, /, **tags: object) -> None:
        """Label the steps that follow, for filtering in the run store. Tags add up, and None removes one."""
        if self._session is not None and self._session.live:
            self._session.guard(self._session.recorder.mark, tags)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Declare evaluation, a checkpoint or the like: it is timed apart from the steps, and may take long."""
        session = self._session
        if session is None or not session.live or threading.get_ident() != session.recorder.state().thread:
            yield
            return
        entered = session.tracker.phases.enter(str(name))
        try:
            yield
        finally:
            session.tracker.phases.leave(entered)

    def track(self, loader: Iterable[T]) -> Tracked[T]:
        """Give the loader's batches, and count the wait for each as `data`. A DataLoader is timed without it."""
        if callable(loader) and not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(
                'track() needs an iterable. Call a function inside `with monitor.phase("data"):`.'
            )
        return Tracked(loader, lambda: self.phase(DATA))

    def pause(self) -> None:
        """Collect nothing and open no stall until `resume`. `log` only counts the step number on."""
        session = self._session
        if session is not None and session.live and not self._paused:
            self._paused = True
            session.tracker.phases.enter(PAUSED)
            session.guard(session.detach)

    def resume(self) -> None:
        session = self._session
        if session is not None and session.live and self._paused:
            self._paused = False
            session.tracker.phases.leave(PAUSED)
            session.guard(session.attach)

    @no_compile
    def read_gradients(self) -> None:
        """Read the gradients now, in place of at the end of backward: after reducing or rescaling by hand."""
        if self._session is not None and self._session.live:
            (tracker := self._session.tracker).guard(tracker.gradients_ready, [], by_hand=True)

    @no_compile
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip the model's gradients to this L2 norm, and give their norm before that, as torch's function does.

        It clips alike whether the monitor is on or off. Every rank must call it. Under a GradScaler, call
        `unscale_` first. It raises under DeepSpeed, Megatron and pipelines, which must do their own clipping.
        """
        return self._clipper(max_norm)

    def close(self) -> None:
        """Remove the hooks and stop serving. The getters still work. Closing again does nothing."""
        if self._session is not None:
            # In a `finally` or `except` block, the exception says how the run ended.
            self._session.close(sys.exception())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._session is not None:
            self._session.close(error)

    def _repr_html_(self) -> str | None:
        from gradlens_otel_exporters.page.card import card

        if self._session is None:
            return None
        return card(self._session.identity.run, self.explain(), self.get_history(), self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its monitor can still be saved, and the file needs nothing of ours."""
        return (type(None), ())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Monitor":
        """A copy of a model that holds its monitor is not watched, but it can still be clipped."""
        copy = Monitor(nn.Identity(), enabled=False)
        copies = {name: memo.get(id(root())) for name, root in self._clipper.roots.items()}
        copy._clipper.roots = {name: weakref.ref(root) for name, root in copies.items() if root is not None}
        return copy

    def _call_back(self, session: Session) -> None:
        stop = None
        for incident in emptied(session.requests.incidents or deque()):
            for callback in self._callbacks:
                try:
                    callback(incident)
                except StopTraining as error:
                    stop = stop or error  # the other callbacks still run: one may be saving a checkpoint
                except Exception as error:
                    session.health.guard("callbacks").count(error)
        if stop is not None:
            raise stop
