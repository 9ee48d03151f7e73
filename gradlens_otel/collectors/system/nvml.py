"""The GPUs' identity, utilisation, power and temperature, if nvidia-ml-py is installed."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.guard import Guard, Health
from gradlens_otel.records import Series

INTERVAL = 5.0  # seconds
OLDEST = 30.0

_FIGURES: dict[Metric, Callable[[Any, Any], float]] = {
    catalog.GPU_UTILIZATION: lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    catalog.GPU_POWER: lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    catalog.GPU_TEMPERATURE: lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
}


class Gpus:
    """A call to a failing GPU can hang, so each reading has a thread of its own, and one runs at a time."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._nvml: Any = None
        self._possible = True
        self._thread: threading.Thread | None = None
        self._asked = float("-inf")
        self._latest: tuple[float, dict[Metric, Series]] = (self._asked, {})

    def poll(self, devices: frozenset[int], now: float) -> None:
        """`devices` are the CUDA devices that hold the model, which proves that CUDA is initialised."""
        busy = self._thread is not None and self._thread.is_alive()
        if devices and self._possible and not busy and now - self._asked >= INTERVAL:
            self._asked = now
            guard = self._health.guard("nvml", background=True)
            arguments = (self._read, devices, guard)
            self._thread = threading.Thread(target=guard, args=arguments, name="gradlens-nvml", daemon=True)
            self._thread.start()

    def series(self, now: float) -> dict[Metric, Series]:
        read, series = self._latest
        return series if now - read <= OLDEST else {}

    def _read(self, devices: frozenset[int], guard: Guard) -> None:
        if self._nvml is None and not self._load(guard):
            self._possible = False
            return
        nvml = self._nvml
        metrics = (catalog.GPU_INFO, *_FIGURES)
        series: dict[Metric, dict[tuple[str, ...], float]] = {one: {} for one in metrics}
        for device in sorted(devices):
            # By UUID, since NVML's own numbers ignore CUDA_VISIBLE_DEVICES.
            properties = torch.cuda.get_device_properties(device)
            if not hasattr(properties, "uuid"):
                message = "GPU figures need torch 2.5 or later."
                return guard.status.unavailable("torch_version", message, logging.INFO)
            uuid = f"{'MIG' if 'MIG' in properties.name else 'GPU'}-{properties.uuid}"
            gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
            series[catalog.GPU_INFO][str(device), uuid, properties.name] = 1
            for metric, read in _FIGURES.items():
                try:
                    series[metric][(str(device),)] = read(nvml, gpu)
                except nvml.NVMLError as error:
                    if error.value not in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT):
                        guard.count(error)
        self._latest = (time.monotonic(), dict(series))

    def _load(self, guard: Guard) -> bool:
        try:
            import pynvml
        except ImportError:
            message = "GPU utilisation, power and temperature are absent: nvidia-ml-py is not installed."
            guard.status.unavailable("not_installed", message, logging.INFO)
            return False
        try:
            pynvml.nvmlInit()  # never shut down, since torch may be using it too
        except pynvml.NVMLError as error:
            message = f"GPU utilisation, power and temperature are absent: {error}."
            guard.status.unavailable("no_driver", message)
            return False
        self._nvml = pynvml
        return True
