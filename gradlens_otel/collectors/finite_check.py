"""Whether weights that no step has tried yet are finite: at a checkpoint, and at the end of the run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.records import Origin, Sample
from gradlens_otel.torch_access.copier import Gathered, HostCopier, is_readable
from gradlens_otel.torch_access.hooks.internals import is_capturing, no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout, local


class FiniteCheck(NamedTuple):
    places: list[Origin]  # parameters first, then running statistics
    norms: Gathered

    def first_nonfinite(self, source: str | None = None) -> Origin | None:
        bad = (self.places[place] for place in np.flatnonzero(~np.isfinite(self.norms.values())))
        return next((origin for origin in bad if source in (None, origin.source)), None)

    def write(self, sample: Sample) -> None:
        """It holds no figure."""


@no_grad_no_modes
def check_weights(layout: Layout, copier: HostCopier, pieces: Sequence[Tensor | None]) -> FiniteCheck | None:
    """Of this rank's `pieces` of the parameters, of which there may be none, and of running statistics.

    Frozen parameters and most buffers are left out: some hold infinity on purpose. Running statistics count,
    since NaN in them leaves training looking fine and ruins evaluation.
    """
    if is_capturing():
        return None
    if pieces and not layout.is_current():
        pieces = (layout := Layout(layout.roots)).parameters
    names = layout.names
    found = [
        (Origin("weight", names.layers[owner]), piece)
        for owner, parameter, piece in zip(names.owners.tolist(), layout.parameters, pieces, strict=False)
        if parameter.requires_grad and piece is not None
    ]
    found += [
        (Origin("statistics", layer), statistic)
        for layer, module in layout.modules.values()
        if isinstance(module, nn.modules.batchnorm._NormBase)
        for statistic in (module.running_mean, module.running_var)
        if statistic is not None
    ]
    found = [(origin, local(tensor)) for origin, tensor in found if is_plain(local(tensor))]
    origins, tensors = [origin for origin, _ in found], [tensor for _, tensor in found]
    return FiniteCheck(origins, Norms(copier)(tensors)) if found else None


def is_plain(tensor: Tensor) -> bool:
    """Whether it has floats that can be read. FSDP frees a parameter's memory and leaves its shape."""
    if is_lazy(tensor) or (type(tensor) is not nn.Parameter and type(tensor.data) is not Tensor):
        return False
    floating = tensor.layout is torch.strided and (tensor.is_floating_point() or tensor.is_complex())
    sized = floating and tensor.element_size() > 1 and tensor.numel() > 0
    return sized and is_readable(tensor) and tensor.untyped_storage().nbytes() > 0
