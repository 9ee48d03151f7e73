"""Whether weights that no step has tried yet are finite: at a checkpoint, and at the end of the run."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradlens_otel.collectors.copier import Gathered, HostCopier, is_readable
from gradlens_otel.collectors.engines.sharding import local
from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.collectors.hooks.internals import is_capturing, unobserved
from gradlens_otel.collectors.model.layout import Layout


class Soundness(NamedTuple):
    layers: list[str]
    norms: Gathered

    def ruined_layer(self) -> str | None:
        bad = np.flatnonzero(~np.isfinite(self.norms.values()))
        return self.layers[bad[0]] if len(bad) else None


@unobserved
def check_weights(layout: Layout, copier: HostCopier) -> Soundness | None:
    """Of this rank's shards. Frozen parameters and most buffers are left out: some hold infinity on purpose."""
    if is_capturing():
        return None
    layout = layout if layout.is_current() else Layout(layout.roots)
    names = layout.names
    found = [
        (names.layers[owner], parameter)
        for owner, parameter in zip(names.owners.tolist(), layout.parameters, strict=True)
        if parameter.requires_grad
    ]
    found += [
        (layer, statistic)
        for layer, module in layout.modules.values()
        if isinstance(module, nn.modules.batchnorm._NormBase)
        for statistic in (module.running_mean, module.running_var)
        if statistic is not None
    ]
    found = [(layer, local(tensor).detach()) for layer, tensor in found if not is_lazy(tensor)]
    found = [(layer, tensor) for layer, tensor in found if _holds_values(tensor)]
    return Soundness([layer for layer, _ in found], Norms(copier)([tensor for _, tensor in found]))


def _holds_values(tensor: Tensor) -> bool:
    """FSDP frees a parameter's memory and leaves its shape."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and is_readable(tensor)
    return (
        plain and tensor.element_size() > 1 and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0
    )
