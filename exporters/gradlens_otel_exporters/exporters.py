"""The one door out of the process: starts the outputs that the settings ask for, and ends them."""

import os
import pkgutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gradlens_otel.config import SettingError, Settings
from gradlens_otel.guard import Guard, Health
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.records import Identity, Snapshot, Update
from gradlens_otel_exporters.outputs.base import Context, Output

CLOSE_SECONDS = 2.5  # for all outputs together, the linger aside
_KEPT_SECONDS = 0.2  # of that for each one, should those before it hang

# By the name of its guard: the class, in outputs/, and whether it is asked for. They start and close in this
# order, so those that wait for the network come last.
OUTPUTS: dict[str, tuple[str, Callable[[Settings], object]]] = {
    "server": ("endpoint:Endpoint", lambda settings: settings.serve),
    "file_sd": ("discovery:Announcement", lambda settings: settings.file_sd),
    "textfile": ("textfile:Textfile", lambda settings: settings.textfile),
    "meter_provider": ("guest:UserProviderOutput", lambda settings: settings.meter_provider is not None),
    "webhook": ("webhook:Webhook", lambda settings: settings.webhook),
    "tensorboard": ("tensorboard:TensorBoard", lambda settings: "tensorboard" in (settings.trackers or "")),
    "wandb": ("wandb:WeightsAndBiases", lambda settings: "wandb" in (settings.trackers or "")),
    "mlflow": ("mlflow:MLflow", lambda settings: "mlflow" in (settings.trackers or "")),
    "otlp": ("otlp:Otlp", lambda _: otlp_wanted()),
}


def otlp_wanted() -> bool:
    """An OTLP exporter has a default address, so there is one only if the environment asks for it."""
    if chosen := os.environ.get("OTEL_METRICS_EXPORTER", "").strip():
        return "otlp" in chosen.lower().replace(" ", "").split(",")
    return any(os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT") for signal in ("", "METRICS_"))


class Exporters:
    """Every output of one monitor. An output that is not asked for is not even imported.

    Raises `SettingError`, before anything has started, if the token's file or the certificate is unusable.
    """

    def __init__(
        self,
        settings: Settings,
        identity: Identity,
        snapshot: Callable[[], Snapshot],
        health: Health,
        place: Callable[[], tuple[Path, int] | None] = lambda: None,
        connect: Callable[[], Any] = lambda: None,
        awaited: float = 0.0,
        page_awaited: bool = False,
    ) -> None:
        self._pid: int | None = os.getpid()  # None once closed
        self._outputs: dict[Guard, Output] = {}
        started: dict[str, Output] = {}
        for name, (where, wanted) in OUTPUTS.items():
            if not wanted(settings):
                continue
            guard = health.guard(name, background=True)
            try:
                make = pkgutil.resolve_name(f"gradlens_otel_exporters.outputs.{where}")
                context = Context(
                    settings,
                    identity,
                    snapshot,
                    place,
                    health,
                    guard,
                    started,
                    connect,
                    awaited,
                    page_awaited,
                )
                self._outputs[guard] = started[name] = make(context)
            except SettingError:
                raise
            except Exception as error:
                pass_on_interrupt(error)
                guard.errors += 1
                cause = f"{type(error).__name__}: {error}"
                guard.status.unavailable(
                    "errors", f"the {name} output did not start, and training goes on: {cause}"
                )
        self.url: str | None = getattr(started.get("server"), "url", None)
        self.scrape_gap: Callable[[], float] = getattr(started.get("server"), "scrape_gap", float)
        self.has_page: Callable[[], bool] = getattr(started.get("server"), "has_page", bool)

    def publish(self, update: Update) -> None:
        """Never blocks."""
        if os.getpid() == self._pid:
            for guard, output in self._outputs.items():
                guard(output.publish, update)

    def close(self, linger: bool = True) -> None:
        """Deliver the final state, within bounds, and stop. Does nothing in a forked child."""
        if os.getpid() != self._pid:
            return
        self._pid = None
        ended = time.monotonic()
        try:
            for guard, output in self._outputs.items():
                guard.enabled = True  # one that rests after errors must still close
                guard(output.end)
            for guard, output in self._outputs.items() if linger else ():
                guard(output.linger, ended)
        finally:  # a second Ctrl-C ends the wait, and must still free the port
            self._stop()

    def _stop(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        with ExitStack() as closing:  # which an interrupt cannot skip
            for later, (guard, output) in enumerate(reversed(self._outputs.items())):
                closing.callback(guard, output.close, deadline - _KEPT_SECONDS * later)
