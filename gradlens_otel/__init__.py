"""Gradient, dead-neuron and throughput monitoring for long PyTorch jobs.

The names exported here are the public API. They load on first use, so the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradlens_otel._version import __version__ as __version__
from gradlens_otel.torch_access import exits as _exits  # noqa: F401

if TYPE_CHECKING:
    from gradlens_otel.config import SettingError
    from gradlens_otel.history.store.schema import StoreError
    from gradlens_otel.inspection.audit import audit_dead_units
    from gradlens_otel.inspection.first_nan import diagnose
    from gradlens_otel.monitor import Monitor, watch
    from gradlens_otel.profiler import profile
    from gradlens_otel.records import Incident, StopTraining
    from gradlens_otel.runs import Run, open_run

__all__ = [
    "Incident",
    "Monitor",
    "Run",
    "SettingError",
    "StopTraining",
    "StoreError",
    "audit_dead_units",
    "diagnose",
    "open_run",
    "profile",
    "watch",
]

_HOMES = {
    "Incident": "records",
    "Monitor": "monitor",
    "Run": "runs",
    "SettingError": "config",
    "StopTraining": "records",
    "StoreError": "history.store.schema",
    "audit_dead_units": "inspection.audit",
    "diagnose": "inspection.first_nan",
    "open_run": "runs",
    "profile": "profiler",
    "watch": "monitor",
}


def __getattr__(name: str) -> object:
    if name in ("profiler", "tools"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
