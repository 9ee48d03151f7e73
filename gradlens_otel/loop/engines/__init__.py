"""Where each training engine keeps its gradients."""

from gradlens_otel.loop.engines.base import Engine, EngineEvents
from gradlens_otel.loop.engines.ddp import Ddp
from gradlens_otel.loop.engines.deepspeed import DeepSpeed
from gradlens_otel.loop.engines.dtensor import DTensors
from gradlens_otel.loop.engines.fsdp1 import Fsdp1
from gradlens_otel.loop.engines.megatron import Megatron
from gradlens_otel.loop.engines.pipelining import Pipeline
from gradlens_otel.loop.engines.plain import Plain
from gradlens_otel.torch_access.hooks.backward import BackwardHooks
from gradlens_otel.torch_access.model.layout import Layout

ENGINES: list[type[Engine]] = [Fsdp1, DeepSpeed, Megatron, Pipeline, DTensors, Ddp, Plain]


def engine_for(layout: Layout, hooks: BackwardHooks, tracker: EngineEvents) -> Engine:
    """The first that claims the model."""
    return next(one for one in [kind(layout, hooks, tracker) for kind in ENGINES] if one.claims())
