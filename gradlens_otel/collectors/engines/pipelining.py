"""torch.distributed.pipelining: a rank holds some stages of the model."""

import sys
from typing import Any

from gradlens_otel.collectors.engines.base import Sharding, Unavailable
from gradlens_otel.collectors.engines.dtensor import DTensors
from gradlens_otel.heap import instances


class Pipeline(DTensors):
    def claims(self) -> bool:
        module = sys.modules.get("torch.distributed.pipelining.stage")
        return module is not None and any(
            stage.num_stages > 1 and any(id(one) in self._layout.modules for one in stage.submod.modules())
            for stage in instances(module._PipelineStageBase)
        )

    def _work_out(self, gradients: list[Any], by_hand: bool) -> Sharding:
        return Sharding(Unavailable("pipeline", "this rank holds one stage of a pipeline"))
