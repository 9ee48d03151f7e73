"""Engines under which `.grad` is not the parameter's gradient."""

from collections.abc import Callable

from gradlens_otel.collectors.engines.base import Unavailable
from gradlens_otel.collectors.engines.plain import Plain
from gradlens_otel.collectors.model.layout import is_a


class Fsdp1(Plain):
    _name, _wrapper, _marks = "FSDP1", "FullyShardedDataParallel", ("_is_flat_param", "_fsdp_flattened")

    def claims(self) -> bool:
        wrapped = any(is_a(root, self._wrapper) for _, root in self._layout.modules.values())
        return wrapped or any(vars(parameter).keys() & self._marks for parameter in self._layout.parameters)

    def attach(self, on_ready: Callable[[list[int]], object]) -> Unavailable:
        return self.gradients(by_hand=False)

    def gradients(self, by_hand: bool) -> Unavailable:
        return Unavailable(self._name.lower(), f"{self._name} keeps gradients in buffers of its own")


class DeepSpeed(Fsdp1):
    _name, _wrapper, _marks = "DeepSpeed", "DeepSpeedEngine", ("ds_id", "_hp_mapping")
