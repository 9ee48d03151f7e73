"""A compiled backward graph: which of its values are gradients, and what the others are in one pass."""

import inspect
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from gradlens_otel.torch_access.saved import insides
from gradlens_otel.torch_access.saved.insides import Unreadable, checked, failing_as, schema_of

_MOST_OPERATIONS = 200  # that are run to get one value back from what was saved
_CASTS = {"convert_element_type", "_to_copy"}
# With views and pointwise operations, these are all that is run. None draws, waits, or costs as a product does.
_CHEAP = {*_CASTS, "_unsafe_view", "clone", "cat", "full", "iota", "arange", "scalar_tensor", "index"}
_CHEAP |= {"lift_fresh_copy", "constant_pad_nd", "repeat", "tril", "triu", "ones", "zeros", "fma"}
_OF_SHAPE_ALONE = ("new_", "sym_size", "sym_numel", "sym_stride", "empty_like", "zeros_like", "full_like")
_META = torch.device("meta")

Part = Callable[[Tensor], Tensor]


def name_of(node: object) -> str:
    """Of its operation, as in `mm`. A wrapper for random state or for changes in place gives that of the wrapped."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return ""
    return str(getattr(_operation(node)[0], "__name__", "")).partition(".")[0]


def arguments_of(node: fx.Node) -> dict[str, Any]:
    target, args = _operation(node)
    if (schema := schema_of(target)) is not None:
        names = [one.name for one in schema.arguments]
    else:
        names = list(inspect.signature(target.__call__).parameters)
    return dict(zip(names, args, strict=False)) | dict(node.kwargs)


def is_torchs_own(node: fx.Node) -> bool:
    """Or arithmetic on sizes. Anything else may hold products, and may launch a kernel whatever the device."""
    target = _operation(node)[0]
    if (schema := schema_of(target)) is not None:
        return bool(schema.name.startswith(("aten::", "prims::")))
    return node.op != "call_function" or target.__module__ in ("_operator", "math", "torch")


def _operation(node: fx.Node) -> tuple[Any, tuple[Any, ...]]:
    wrapper = getattr(node.target, "__name__", "")
    if wrapper.startswith("auto_functionalized") or wrapper.endswith("run_with_rng_state"):
        place = int(wrapper == "run_with_rng_state")
        return node.args[place], node.args[place + 1 :]
    return node.target, node.args


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or name_of(node) in _CASTS


def _is_cheap(node: fx.Node) -> bool:
    target: Any = node.target
    if (schema := schema_of(target)) is None:
        return _operation(node)[0] is target and is_torchs_own(node)
    if schema.is_mutable or torch.Tag.nondeterministic_seeded in target.tags or not is_torchs_own(node):
        return False
    return (
        (target.is_view and name_of(node) != "as_strided")
        or _is_pointwise(node)
        or name_of(node) in {*_CHEAP, "sym_size"}
    )


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if name_of(node) in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        return torch.reshape(*args)  # Inductor chooses strides of its own, so a view may not be possible
    return _operation(node)[0](*args, **kwargs)


class Program:
    """What is the same in every pass. It holds no tensor of any."""

    def __init__(self, code: insides.Code) -> None:
        self.code = code
        self.gradients = dict.fromkeys(code.tangents.values())  # in the graph's order
        self.costs: dict[fx.Node, float] = {}  # in operations, with nothing kept for a second use
        for node in code.graph.nodes:
            flows = [one for one in node.all_input_nodes if one in self.gradients]
            if flows and node.op != "output" and not name_of(node).startswith(_OF_SHAPE_ALONE):
                self.gradients[node] = None
            own = 1 if node not in self.gradients and _is_cheap(node) else math.inf
            self.costs[node] = own + sum(map(self.costs.__getitem__, node.all_input_nodes))
        self.notes: dict[object, Any] = {}  # what its readers have worked out
        self.sizes: object = None  # of the inputs for which `forms` holds
        self.forms: dict[fx.Node, Any] = {}


_programs: WeakKeyDictionary[type, Program | str] = WeakKeyDictionary()  # or the reason for none


class ProgramPass:
    """One pass through a program, with what its forward has saved."""

    def __init__(self, node: Any) -> None:
        if type(node) not in _programs:
            try:
                _programs[type(node)] = Program(insides.code_of(node))
            except Unreadable as error:
                _programs[type(node)] = error.reason
        if isinstance(program := _programs[type(node)], str):
            raise Unreadable(program)
        self.program, self.exits = program, insides.exits_of(node, program.code)
        self._inputs, self._sized = insides.inputs_of(node, program.code), False

    @failing_as("not_saved")
    def value(self, argument: Any, part: Part | None = None) -> Any:
        """What the compiler did not save is worked out again, if that is cheap: of a `part`, only that part."""

        def allowed(node: fx.Node) -> Any:
            if self.program.costs[node] > _MOST_OPERATIONS:
                raise Unreadable("not_saved")
            return self._value(node, part)

        return map_arg(argument, allowed)

    @failing_as("unknown_operation")
    def form(self, node: fx.Node) -> Any:
        """Its value on the meta device, which gives the shape of any, gradients too."""
        program, waiting = self.program, [node]
        if not self._sized:
            given = self._inputs.values()
            sizes = [one.shape if isinstance(one, Tensor) else one for one in given]
            program.forms = program.forms if sizes == program.sizes else {}
            program.sizes, self._sized = sizes, True
        forms = program.forms
        while waiting:
            if missing := [one for one in waiting[-1].all_input_nodes if one not in forms]:
                waiting += missing
            elif (last := waiting.pop()) not in forms:
                forms[last] = self._form(last, forms)
        return forms[node]

    def _given(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return attrgetter(str(node.target))(self.program.code.attributes)
        return self._inputs.get(node)

    def _value(self, node: fx.Node, part: Part | None) -> Any:
        if node.op != "call_function":
            found = checked(self._given(node))
        else:
            inner = part if _is_pointwise(node) else None
            given: Any = map_arg((node.args, node.kwargs), lambda one: self._value(one, inner))
            args, kwargs = given
            if name_of(node) == "index" and torch.bool in [getattr(one, "dtype", None) for one in args[1]]:
                raise Unreadable("not_saved")  # that waits for the device
            found = _call(node, args, kwargs)
            part = None if inner else part
        return part(found) if part and isinstance(found, Tensor) and found.ndim else found

    def _form(self, node: fx.Node, forms: dict[fx.Node, Any]) -> Any:
        if node.op != "call_function":
            if isinstance(given := self._given(node), Tensor):
                return torch.empty(given.shape, dtype=given.dtype, device=_META)
            return given
        if not is_torchs_own(node):
            raise Unreadable("unknown_operation", f"the cost of {name_of(node)} cannot be read")
        args, kwargs = _operation(node)[1], {k: v for k, v in node.kwargs.items() if k != "rng_state"}
        args, kwargs = map_aggregate(
            map_arg((args, kwargs), forms.__getitem__),
            lambda one: _META if isinstance(one, torch.device) else one,
        )
        return _call(node, args, kwargs)
