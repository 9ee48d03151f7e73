"""Where each training engine keeps its gradients."""

from gradlens_otel.collectors.engines.base import Engine
from gradlens_otel.collectors.engines.ddp import Ddp
from gradlens_otel.collectors.engines.dtensor import DTensors
from gradlens_otel.collectors.engines.opaque import DeepSpeed, Fsdp1
from gradlens_otel.collectors.engines.pipelining import Pipeline
from gradlens_otel.collectors.engines.plain import Plain

ENGINES: list[type[Engine]] = [Fsdp1, DeepSpeed, Pipeline, DTensors, Ddp, Plain]
