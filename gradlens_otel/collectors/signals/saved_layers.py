"""Finds the model's layers in a backward graph, which has no names: by the weights that its gradients reach."""

from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradlens_otel.collectors.signals.chunked import CONVOLUTIONS, is_linear, measurable
from gradlens_otel.torch_access.model.layout import ROOT, Layout
from gradlens_otel.torch_access.saved.insides import is_compiled
from gradlens_otel.torch_access.saved.kinds import CONVOLUTION, LEAF, PASSING, PRODUCT
from gradlens_otel.torch_access.saved.operations import Compiled, Graph, Operation, reach

_NEARBY = 200  # operations that are searched for a weight
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class RouterChoice(NamedTuple):
    layer: str
    k: int
    experts: int


class SavedLayers:
    """One backward pass, for as long as it has not begun."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self.graph, self.layout = graph, layout
        self._modules = dict(layout.modules.values())  # of a wrapper and its module, the module
        self._shards = layout.shards()

    def position_of(self, parameter: object) -> int | None:
        return self.layout.positions.get(id(self._shards.get(id(parameter), parameter)))

    def compiled_uses(self) -> set[bool]:
        """Of each use of the model's parameters, whether it is in compiled code."""
        edges = [(node, earlier) for node in self.graph.nodes for earlier, _ in node.next_functions]
        users = [node for node, one in edges if self.position_of(getattr(one, "variable", None)) is not None]
        return set(map(is_compiled, users))

    def takers(self, eager_too: bool) -> Iterator[tuple[str, nn.Module, Operation]]:
        """Each use of a linear or convolutional layer, with the operation that makes its weight's gradient."""
        for one in self.graph.operations(PRODUCT, CONVOLUTION):
            for position in self._weights(one) if eager_too or isinstance(one, Compiled) else ():
                found = self._takers.get(position, [])
                if len(found) == 1 and isinstance(found[0][1], CONVOLUTIONS) == (one.kind == CONVOLUTION):
                    yield *found[0], one

    def input_of(self, layer: str, module: nn.Module, operation: Operation) -> tuple[Tensor, bool] | None:
        """With whether it gets a gradient. None if the weight was used in some other way than the layer's own."""
        if operation.kind == CONVOLUTION:
            fed = measurable(operation.value("input"))
            return None if fed is None else (fed, operation.has_partner())
        weight: Any = module.weight
        sizes = weight.shape[:: 1 if isinstance(module, nn.Linear) else -1]
        if (fed := measurable(operation.factor())) is None or fed.shape[1:] != sizes[1:]:
            return None
        # With one output, Inductor gets the input's gradient without a product.
        return fed, operation.has_partner() or (sizes[0] == 1 and layer != self.layout.names.layers[0])

    def _holder(self, positions: list[int]) -> str:
        """The module that holds a projection, and so makes the calls that use its result."""
        names = self.layout.names
        paths = [names.layers[names.owners[one]].split(".") for one in positions]
        path = [
            parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        ]
        while path and _only_projects(self._modules.get(".".join(path))):
            path.pop()
        return ".".join(path) or ROOT

    def attender(self, *operations: Operation) -> str | None:
        """The holder of the queries' projection. Some leave the attention itself to a child that has no weights."""
        if not (positions := self._nearest_weights(*operations)):
            return None
        if (layer := self._holder(positions)) not in self._modules:
            return layer
        children = self._modules[layer].children()
        inner = [one for one in children if "Attention" in type(one).__name__ and not [*one.parameters()]]
        return self.layout.modules.path_of(inner[0]) if len(inner) == 1 else layer

    def untrained(self) -> str | None:
        """A layer that multiplies and gets no gradient in this pass, of a model in which others do."""
        leaves = [self._shards.get(id(one), one) for one in self.graph.leaves()]
        reached = {position for one in leaves for position in self.layout.members(one)}
        for root in self.layout.roots.values():
            found = {
                self.layout.modules.path_of(module): self.position_of(weight) in reached
                for module in root.modules()
                if id(module) in self.layout.modules
                and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
                for weight in module._parameters.values()
                if weight is not None and weight.ndim > 1
            }
            if any(found.values()) and not all(found.values()):
                return min(found, key=found.__getitem__)
        return None

    def choice(self, operation: Operation) -> RouterChoice | None:
        """A router takes some of a linear map's outputs, and more weights are used afterwards."""
        positions = self._nearest_weights(operation)
        weights = [self.layout.parameters[one].shape for one in positions]
        if len(weights) != 1 or operation not in self._before_products:
            return None
        scores, chosen = operation.shape("self"), operation.shape("index")
        if (
            len(scores) < 2
            or operation.value("dim") not in (-1, len(scores) - 1)
            or scores[-1] not in weights[0]
        ):
            return None
        k, rest = divmod(chosen.numel(), max(1, scores[:-1].numel()))
        return None if rest else RouterChoice(self._holder(positions), k, scores[-1])

    @cached_property
    def _before_products(self) -> set[Operation]:
        return {one for one, _ in reach(self.graph.operations(PRODUCT, CONVOLUTION), lambda _: True)}

    @cached_property
    def _takers(self) -> dict[int | None, list[tuple[str, nn.Module]]]:
        """A layer's weight may have its first name elsewhere, as a tied head's has."""
        found: dict[int | None, list[tuple[str, nn.Module]]] = {}
        for layer, module in self._modules.items():
            if is_linear(module) or isinstance(module, CONVOLUTIONS):
                found.setdefault(self.position_of(module._parameters.get("weight")), []).append(
                    (layer, module)
                )
        return found

    def _weights(self, product: Operation) -> list[int]:
        reached = reach(product.earlier(), lambda one: one.kind == PASSING, _NEARBY)
        leaves = [self.position_of(one.node.variable) for one, _ in reached if one.kind == LEAF]  # type: ignore[union-attr]
        return [one for one in leaves if one is not None and self.layout.parameters[one].ndim > 1]

    def _nearest_weights(self, *operations: Operation) -> list[int]:
        for start in [earlier for one in operations for earlier in one.earlier()]:
            reached = reach([start], lambda one: one.kind not in (PRODUCT, CONVOLUTION), _NEARBY)
            for product in [one for one, _ in reached if one.kind in (PRODUCT, CONVOLUTION)]:
                if positions := self._weights(product):
                    return positions
        return []


def _only_projects(module: nn.Module | None) -> bool:
    """An adapter's wrapper has `in_features` too."""
    plain = module is None or type(module) in _CONTAINERS or isinstance(module, CONVOLUTIONS)
    return plain or is_linear(module) or hasattr(module, "in_features")
