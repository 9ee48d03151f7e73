"""Real values for those meta tensors that follow from the input alone.

Models ask about their masks and positions, such as whether any token is padding, and meta tensors cannot say.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradlens_otel.tensors import map_tensors, tensors_in

_LARGEST = 2**23  # elements


class Values:
    def __init__(self, stand_ins: Any, originals: Any) -> None:
        self._known: Any = WeakIdKeyDictionary()
        for stand_in, original in zip(tensors_in(stand_ins), tensors_in(originals), strict=True):
            if stand_in.is_meta and not original.is_meta and not original.is_floating_point():
                self._known[stand_in] = original.to("cpu", copy=True)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation, and again on the CPU if all its meta arguments have values."""
        metas = [one for one in tensors_in((args, kwargs)) if one.is_meta]
        to_meta = str(kwargs.get("device")) == "meta"
        if not (metas or to_meta) or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        if not all(one in self._known for one in metas):
            if func._schema.is_mutable:
                self._forget(tensors_in((args[:1], kwargs)))
            return func(*args, **kwargs)
        real_args, real_kwargs = map_tensors(lambda one: self._known.get(one, one), (args, kwargs))
        if to_meta:
            real_kwargs = real_kwargs | {"device": torch.device("cpu")}
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):  # it needs the values
            real = func(*real_args, **real_kwargs)
            moved = "device" in kwargs and not to_meta
            result = real if moved else map_tensors(lambda one: one.to("meta"), real)
        else:
            if not func._schema.is_mutable and sum(one.numel() for one in tensors_in(result)) > _LARGEST:
                return result
            real = func(*real_args, **real_kwargs)
        self._known.update(zip(tensors_in(result), tensors_in(real), strict=True))
        return result

    def _forget(self, written: list[Tensor]) -> None:
        storages = {one.untyped_storage()._cdata for one in written}
        for tensor in [one for one in self._known if one.untyped_storage()._cdata in storages]:
            del self._known[tensor]
