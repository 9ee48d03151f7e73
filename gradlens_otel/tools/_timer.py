"""A timer that waits for the device."""

import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, Self, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def synchronize(device: torch.device | str | int | None = None) -> None:
    """Wait for a device; by default for the current accelerator, if one is in use."""
    if device is not None:
        chosen = torch.device(device)
        if chosen.type == "mps":
            torch.mps.synchronize()
        elif chosen.type not in ("cpu", "meta"):
            getattr(torch, chosen.type).synchronize(chosen)
        return
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            backend.synchronize()
    if torch.backends.mps.is_available():
        torch.mps.synchronize()


class Timer:
    """Runs from its creation, or through a `with` block. As a decorator, it adds a lap for each call."""

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        *,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.laps: list[float] = []
        self._device, self._clock = device, clock
        self._stopped: float | None = None
        self._started = self._lap_started = self._now()

    @property
    def elapsed(self) -> float:
        """Seconds since the start, or the length of the `with` block once that has ended."""
        return self._now() - self._started

    def lap(self) -> float:
        """Seconds since the last lap, or the start. They are also added to `laps`."""
        now = self._now()
        self.laps.append(now - self._lap_started)
        self._lap_started = now
        return self.laps[-1]

    def __enter__(self) -> Self:
        self._stopped = None
        self._started = self._lap_started = self._now()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopped = self._now()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            timer = Timer(self._device, clock=self._clock)
            try:
                return function(*args, **kwargs)
            finally:
                self.laps.append(timer.elapsed)

        return timed

    def _now(self) -> float:
        if self._stopped is not None:
            return self._stopped
        synchronize(self._device)
        return self._clock()
