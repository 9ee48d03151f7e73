"""The operations that a backward pass will meet, in one form whether they are compiled or not."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradlens_otel.torch_access.saved import insides
from gradlens_otel.torch_access.saved.insides import Unreadable, checked
from gradlens_otel.torch_access.saved.kinds import (
    CONVOLUTION,
    FLASH,
    FLEX,
    OTHER,
    OVER,
    PASSING,
    PRODUCT,
    TIMES,
    chances_of,
    kind_of,
    kinds_of,
    products_of,
)
from gradlens_otel.torch_access.saved.program import Part, ProgramPass, arguments_of, name_of

_EAGER_NAMES = {"chances": ("result",), "index": ("indices", "index"), "by": ("other", "self")}
_MOST_NODES = 100_000


class Eager(NamedTuple):
    """An autograd node, or one side of a product's."""

    graph: "Graph"
    node: Any
    kind: str
    of_left: bool = False  # this product gives the gradient of the left factor

    def earlier(self) -> list["Operation"]:
        """Where its gradient goes."""
        edges = self.node.next_functions
        edges = [edges[-1 - self.of_left]] if self.kind == PRODUCT else edges
        return [one for edge in edges for one in self.graph.entering(*edge)]

    def value(self, name: str, part: Part | None = None) -> Any:
        """Something that it has saved, or None if it has nothing of that name."""
        if self.kind in (FLEX, FLASH):
            arguments = insides.flex_arguments if self.kind == FLEX else insides.flash_arguments
            found = arguments(self.node).get(name)
        else:
            tried = (insides.saved_by(self.node, one) for one in _EAGER_NAMES.get(name, (name,)))
            found = next(iter([one for one in tried if one is not None]), None)
        found = [*map(checked, found)] if isinstance(found, tuple) else checked(found)
        return part(found) if part and isinstance(found, Tensor) else found

    def shape(self, name: str) -> torch.Size:
        return (
            insides.shape_into(self.node)
            if name == "self"
            else torch.Size(getattr(self.value(name), "shape", ()))
        )

    def factor(self) -> Tensor:
        """A product's saved factor, with the axis that it shares with the result next to last."""
        names = ("mat2", "batch2") if self.of_left else ("self", "mat1", "batch1")
        found: Tensor = next(iter([one for one in map(self.value, names) if one is not None]))
        return found.mT if self.of_left else found

    def is_batched(self) -> bool:
        """A linear layer's product is not, and attention's is."""
        return type(self.node).__name__.startswith(("Bmm", "Baddbmm"))

    def has_partner(self) -> bool:
        """Whether the saved factor, or a convolution's input, gets a gradient too."""
        return self.node.next_functions[0 if self.kind == CONVOLUTION else self.of_left - 2][0] is not None


class Compiled(NamedTuple):
    """A node of a compiled backward graph. Its methods are those of `Eager`."""

    graph: "Graph"
    run: ProgramPass
    node: fx.Node
    kind: str

    @property
    def of_left(self) -> bool:
        return products_of(self.run)[self.node][1]

    def earlier(self) -> list["Operation"]:
        users = [one for one in self.node.users if one in self.run.program.gradients]
        users.sort(key=lambda one: one.args[1] if name_of(one) == "getitem" else 0)  # type: ignore[arg-type, return-value]
        found: list[Operation] = [self.graph.within(self.run, one) for one in users]
        if len(users) < len(self.node.users):
            edges = [edge for node, edge in self.run.exits if node is self.node]
            found += [one for edge in edges for one in self.graph.entering(*edge)]
        return found

    def value(self, name: str, part: Part | None = None) -> Any:
        return self.run.value(self._argument(name), part)

    def shape(self, name: str) -> torch.Size:
        if name_of(argument := self._argument(name)) == "new_zeros":
            return torch.Size(self.run.value(argument.args[1]))
        return torch.Size(
            getattr(self.run.form(argument), "shape", ()) if isinstance(argument, fx.Node) else ()
        )

    def factor(self) -> Tensor:
        left, right = self.node.args
        is_right = left in self.run.program.gradients
        found: Tensor = self.run.value(right if is_right else left)
        return found if is_right else found.mT

    def is_batched(self) -> bool:
        return name_of(self.node) == "bmm"

    def has_partner(self) -> bool:
        if self.kind == CONVOLUTION:
            return bool(self.value("output_mask")[0])
        source, of_left = products_of(self.run)[self.node]
        return (source, not of_left) in products_of(self.run).values()

    def _argument(self, name: str) -> Any:
        if name == "chances":
            return chances_of(self.node, self.run.program.gradients)
        if name == "by":
            return self.node.args[self.node.args[0] in self.run.program.gradients]
        arguments = arguments_of(self.node)
        return arguments["block_mask"][-1] if name == "mask_graph" else arguments.get(name)


Operation = Eager | Compiled


class Graph:
    """All that lies behind the outputs of one backward pass. Close it before that begins, which reuses memory."""

    def __init__(self, outputs: Iterable[object], passed: set[int]) -> None:
        """`passed` has the numbers of nodes whose operations were given for an earlier pass, and gets the others."""
        starts = (getattr(one, "grad_fn", None) or getattr(one, "node", None) for one in outputs)
        self.nodes: list[Any] = list(dict.fromkeys(filter(None, starts)))
        self.unread: tuple[str, str] | None = None  # why some compiled code is closed to us
        self._runs: dict[Any, ProgramPass] = {}
        self._operations: list[Operation] = []
        seen = set(self.nodes)
        for node in self.nodes:
            for earlier, _ in node.next_functions if len(seen) < _MOST_NODES else ():
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    self.nodes.append(earlier)
        for node in self.nodes:
            found = self._operations_of(node)
            if (number := node._sequence_nr()) not in passed:
                passed.add(number)
                self._operations += found

    def close(self) -> None:
        self.nodes, self._runs, self._operations = [], {}, []

    def operations(self, *kinds: str) -> list[Operation]:
        return [one for one in self._operations if one.kind in kinds]

    def leaves(self) -> list[Tensor]:
        """Those that get a gradient. Compiled code also has edges to what it uses without one."""
        edges = [edge for run in self._runs.values() for _, edge in run.exits]
        edges += [edge for node in self.nodes if node not in self._runs for edge in node.next_functions]
        return [node.variable for node, _ in edges if hasattr(node, "variable")]

    def entering(self, node: Any, place: int) -> list[Operation]:
        if node is None:
            return []
        if insides.is_compiled(node):
            run = self._runs.get(node)
            tangent = run and run.program.code.tangents.get(place)
            return [self.within(run, tangent)] if run and tangent else []
        if (kind := kind_of(node)) != PRODUCT:
            return [Eager(self, node, kind)]
        sides = [one for one in (True, False) if node.next_functions[-1 - one][0] is not None]
        return [Eager(self, node, kind, one) for one in sides]

    def within(self, run: ProgramPass, node: fx.Node) -> Compiled:
        return Compiled(self, run, node, kinds_of(run)[node])

    def _operations_of(self, node: Any) -> list[Operation]:
        if not insides.is_compiled(node):
            return self.entering(node, 0)
        try:
            run = self._runs[node] = ProgramPass(node)
        except Unreadable as error:
            self.unread = (error.reason, str(error))
            return []
        return [Compiled(self, run, *one) for one in kinds_of(run).items() if one[1] not in (PASSING, OTHER)]


def reach(
    starts: Iterable[Operation], through: Callable[[Operation], bool], most: int = _MOST_NODES
) -> Iterator[tuple[Operation, tuple[Operation, ...]]]:
    """These and what their gradients reach, the nearest first. Each comes with the scalings on the way to it."""
    found: dict[Operation, tuple[Operation, ...]] = dict.fromkeys(starts, ())
    for one in (order := list(found)):
        yield one, found[one]
        if len(order) < most and through(one):
            new = [earlier for earlier in one.earlier() if earlier not in found]
            found |= dict.fromkeys(new, (*found[one], one) if one.kind in (TIMES, OVER) else found[one])
            order += new
