"""Model FLOP/s and MFU, or the reason why they are absent."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.system.peaks import peak_flops
from gradlens_otel.config import Settings
from gradlens_otel.guard import Health
from gradlens_otel.records import FlopCount, Sample, Series
from gradlens_otel.worker.consumer import Consumer

WINDOW = 60  # seconds
AGREEMENT = 1.1  # between the latest counts, for them to stand for the steps that are not counted
_OWN_FIGURE = "Set flops_per_token, flops_per_sample or flops_per_step; gl.profile() gives each."


class Efficiency(Consumer):
    """Each step's FLOPs are a figure for one token, sample or step, times the step's size."""

    def __init__(self, loop: Callable[[], LoopState], settings: Settings, health: Health) -> None:
        given = {"tokens": settings.flops_per_token, "samples": settings.flops_per_sample}
        given["steps"] = settings.flops_per_step
        self._given = {unit: flops for unit, flops in given.items() if flops is not None}
        self._rates = dict(self._given)  # by unit, the best first
        self._counted: deque[dict[str, float]] = deque(maxlen=3)
        self._why_no_rate = ("not_counted", f"no backward pass through the model was seen. {_OWN_FIGURE}")
        self._loop, self._settings = loop, settings
        self._precision: str | None = settings.precision
        self._guard = health.guard("mfu")
        self._window: deque[list[float]] = deque(maxlen=WINDOW)  # a second, its FLOPs, its steps' time
        self._last_seconds = 0.0
        self._peak = settings.peak_flops
        self._looked_up: object = None
        self._why_no_peak = ("", "")

    def add(self, samples: Sequence[Sample]) -> None:
        for sample in samples if self._settings.signals.get("mfu", True) else ():
            sizes = {"tokens": sample.tokens, "samples": sample.samples, "steps": 1}
            if sample.flops is not None:
                self._learn(sample.flops, sizes)
            if sample.step_seconds is not None:
                self._count(int(sample.time or 0), sample.step_seconds, sizes)

    def _count(self, second: int, seconds: float, sizes: dict[str, float | None]) -> None:
        for unit, rate in self._rates.items():
            if (size := sizes[unit]) is not None and 0 <= size < math.inf:
                self._note(second, rate * size, seconds)
                return
        self._window.clear()
        if self._rates:
            unit = next(iter(self._rates))
            self._absent("no_batch_size", f"the FLOPs follow the number of {unit}. Pass {unit}= to log().")
        else:
            self._absent(*self._why_no_rate)

    def series(self, now: float) -> dict[Metric, Series]:
        if not self._window or now - self._window[-1][0] > WINDOW + 5 * self._last_seconds:
            return {}  # a run that stands still must not show its old speed
        if not (self._guard.enabled or self._given):
            return {}
        recent = [second for second in self._window if second[0] > self._window[-1][0] - WINDOW]
        if not (seconds := sum(second[2] for second in recent)):
            return {}
        speed = sum(second[1] for second in recent) / seconds
        series: dict[Metric, Series] = {catalog.MODEL_FLOPS: {(): speed}}
        if self._peak is not None:
            if speed > self._peak:
                hint = "peak_flops and the flops_per_* settings count single operations, such as 312e12"
                self._guard.status.say_once("above", f"MFU is above 100%, so a figure is wrong: {hint}.")
            series |= {catalog.PEAK_FLOPS: {(): self._peak}, catalog.MFU: {(): speed / self._peak}}
        return series

    def _note(self, second: int, flops: float, seconds: float) -> None:
        if not self._window or self._window[-1][0] != second:
            self._window.append([second, 0.0, 0.0])
            self._find_peak()
        latest, self._last_seconds = self._window[-1], seconds
        latest[1] += flops
        latest[2] += seconds

    def _learn(self, count: FlopCount, sizes: dict[str, float | None]) -> None:
        self._precision = self._settings.precision or count.precision
        if self._given:
            return
        if count.flops is None:
            self._rates, self._why_no_rate = {}, (count.reason, f"{count.detail}. {_OWN_FIGURE}")
            return
        self._counted.append({unit: count.flops / size for unit, size in sizes.items() if size and size > 0})
        self._rates = {}
        for unit in self._counted[-1]:
            rates = [counted[unit] for counted in self._counted if unit in counted]
            if max(rates) <= AGREEMENT * min(rates):
                self._rates = {unit: fmean(rates)}
                break
        why = "steps differ in cost. Pass tokens= or samples= to log(), or set flops_per_token or the like."
        self._why_no_rate = ("steps_vary", why)

    def _find_peak(self) -> None:
        devices, precision = self._loop().devices, self._precision
        if self._settings.peak_flops is None and self._looked_up != (devices, precision):
            self._looked_up, self._peak = (devices, precision), None
            names = [torch.cuda.get_device_name(device) for device in sorted(devices)]
            peaks = [peak_flops(name, precision or "bfloat16") for name in names]
            if names and precision is None:
                self._why_no_peak = ("unknown_precision", "the precision cannot be seen. Set precision.")
            elif not names or None in peaks:
                what = f"{names[peaks.index(None)]} in {precision}" if names else "this device"
                self._why_no_peak = ("unknown_device", f"the peak of {what} is not known. Set peak_flops.")
            else:
                self._peak = sum(filter(None, peaks))
        if self._peak is None:
            self._absent(*self._why_no_peak)
        else:
            self._guard.status.available()

    def _absent(self, reason: str, why: str) -> None:
        asked_for = self._given or self._settings.peak_flops or self._settings.precision
        level = logging.WARNING if asked_for else logging.INFO
        self._guard.status.unavailable(reason, f"MFU is absent: {why}", level)
