"""Small tools for looking into a model and for experiments. They are independent of the monitor."""

from gradlens_otel.tools._choice import layers
from gradlens_otel.tools._environment import environment
from gradlens_otel.tools._hooks import Hooks, attach
from gradlens_otel.tools._modules import device, freeze, on_device, sizeof, unfreeze
from gradlens_otel.tools._random import seed
from gradlens_otel.tools._recorder import Recorder
from gradlens_otel.tools._snapshots import Snapshots
from gradlens_otel.tools._timer import Timer

__all__ = [
    "Hooks",
    "Recorder",
    "Snapshots",
    "Timer",
    "attach",
    "device",
    "environment",
    "freeze",
    "layers",
    "on_device",
    "seed",
    "sizeof",
    "unfreeze",
]
