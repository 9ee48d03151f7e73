"""Where each training engine keeps its gradients."""

from gradlens_otel.collectors.engines.base import Engine, Tracker
from gradlens_otel.collectors.engines.ddp import Ddp
from gradlens_otel.collectors.engines.deepspeed import DeepSpeed
from gradlens_otel.collectors.engines.dtensor import DTensors
from gradlens_otel.collectors.engines.fsdp1 import Fsdp1
from gradlens_otel.collectors.engines.megatron import Megatron
from gradlens_otel.collectors.engines.pipelining import Pipeline
from gradlens_otel.collectors.engines.plain import Plain
from gradlens_otel.collectors.hooks.backward import BackwardHooks
from gradlens_otel.collectors.model.layout import Layout

ENGINES: list[type[Engine]] = [Fsdp1, DeepSpeed, Megatron, Pipeline, DTensors, Ddp, Plain]


def engine_for(layout: Layout, hooks: BackwardHooks, tracker: Tracker) -> Engine:
    """The first that claims the model."""
    return next(one for one in [kind(layout, hooks, tracker) for kind in ENGINES] if one.claims())
