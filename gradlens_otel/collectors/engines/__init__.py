"""Where each training engine keeps its gradients."""

from gradlens_otel.collectors.engines.ddp import Ddp
from gradlens_otel.collectors.engines.deepspeed import DeepSpeed
from gradlens_otel.collectors.engines.dtensor import DTensors
from gradlens_otel.collectors.engines.fsdp1 import Fsdp1
from gradlens_otel.collectors.engines.megatron import Megatron
from gradlens_otel.collectors.engines.pipelining import Pipeline
from gradlens_otel.collectors.engines.plain import Plain

ENGINES: list[type[Plain]] = [Fsdp1, DeepSpeed, Megatron, Pipeline, DTensors, Ddp, Plain]
