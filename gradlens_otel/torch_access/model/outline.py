"""The model as the run store describes it."""

from torch.nn.parameter import is_lazy

from gradlens_otel.bounds import digest
from gradlens_otel.history.store.batch import Module
from gradlens_otel.torch_access.model.layout import Layout


def modules_of(layout: Layout) -> list[Module]:
    """In model order. A wrapper gives way to what it wraps, and a tied parameter counts once."""
    counts: dict[str, list[int]] = {}
    for owner, parameter in zip(layout.names.owners.tolist(), layout.parameters, strict=True):
        size = 0 if is_lazy(parameter) else getattr(parameter, "ds_numel", parameter.numel())
        count = counts.setdefault(layout.names.layers[owner], [0, 0])
        count[0] += size
        count[1] += size * parameter.requires_grad
    types = {name: type(module).__name__ for name, module in layout.modules.values()}
    return [Module(name, kind, *counts.get(name, (0, 0))) for name, kind in types.items()]


def shape_of(layout: Layout) -> str:
    shapes = [
        None if is_lazy(parameter) else tuple(getattr(parameter, "ds_shape", parameter.shape))
        for parameter in layout.parameters
    ]
    return digest(ascii((layout.names.parameters, shapes)), 16)
