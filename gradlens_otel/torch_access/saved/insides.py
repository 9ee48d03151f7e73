"""All that is private to torch about saved tensors and compiled graphs. Where it differs, nothing is read."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, fx, nn

from gradlens_otel.interrupts import pass_on_interrupt

F = TypeVar("F", bound=Callable[..., Any])

_WHY = {
    "torch_version": "this torch keeps what it saves in another way",
    "not_saved": "the forward pass does not save what that needs, as under activation checkpointing",
    "sharded": "the compiled code has DTensors or other subclasses of Tensor",
    "unknown_operation": "the compiled code has an operation that is not known",
}
_OWN_GRADIENT = ("non_alias", "unsafe_view_alias", "custom_function_view")  # kinds of output


class Unreadable(Exception):
    def __init__(self, reason: str, why: str = "") -> None:
        super().__init__(why or _WHY[reason])
        self.reason = reason


def failing_as(reason: str) -> Callable[[F], F]:
    """Any error of the function makes it `Unreadable`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Unreadable:
                raise
            except Exception as error:
                pass_on_interrupt(error)
                raise Unreadable(reason) from error

        return cast(F, call)

    return decorate


class Code(NamedTuple):
    """A compiled backward pass."""

    graph: fx.Graph
    attributes: nn.Module  # its constants and inner graphs
    tangents: dict[int, fx.Node]  # the gradients that it takes, by the place of the forward's output


def is_compiled(node: object) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


@failing_as("torch_version")
def code_of(node: Any) -> Code:
    function = node._forward_cls
    if function.maybe_subclass_metadata is not None:
        raise Unreadable("sharded")
    if hasattr(info := function._lazy_backward_info, "bw_module"):
        graph, attributes = info.bw_module.graph, info.bw_module
    else:
        graph, attributes = _from_cache(*info.bw_module_fn.__self__.args)
    about = function.metadata
    changed = [about.input_info[place] for place in about.mutated_inp_runtime_indices]
    takes = [one.mutates_data and one.requires_grad for one in changed]
    for one in about.output_info:
        wanted = getattr(one, "requires_grad_for_backward", one.requires_grad)
        takes.append(wanted and one.output_type.name in _OWN_GRADIENT and issubclass(one.raw_type, Tensor))
    places = [place for place, taken in enumerate(takes + [True] * about.num_intermediate_bases) if taken]
    tangents = [one for one in graph.nodes if one.op == "placeholder" and one.name.startswith("tangents_")]
    return Code(graph, attributes, dict(zip(places, tangents, strict=True)))


def _from_cache(body: dict[str, Any], imports: str) -> tuple[fx.Graph, nn.Module]:
    """The cache keeps source text. torch's own way back patches `nn.Module` for all threads, and runs some of it."""
    graph, names, attributes = fx.Graph(), dict[str, Any](), nn.Module()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    exec(imports + body["_code"], names)
    vars(attributes).update(body)

    class Recorded:
        def __init__(self, target: Any) -> None:
            self.__target = target

        def __getattr__(self, name: str) -> Any:
            if self.__target is attributes:
                return tracer.create_proxy("get_attr", name, (), {})
            return Recorded(getattr(self.__target, name))

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return tracer.create_proxy("call_function", self.__target, args, kwargs)

    names["torch"] = SimpleNamespace(**vars(torch) | {"ops": Recorded(torch.ops)})
    code = names["forward"].__code__
    inputs = [
        tracer.create_proxy("placeholder", one, (), {}) for one in code.co_varnames[1 : code.co_argcount]
    ]
    graph.output(tracer.create_arg(names["forward"](Recorded(attributes), *inputs)))
    return graph, attributes


@failing_as("torch_version")
def inputs_of(node: Any, code: Code) -> dict[fx.Node, Any]:
    """What the compiled backward pass will get. In the gradients' places are tensors that have only a shape."""
    values = [*node.symints, *_unpacked(node), *getattr(node, "_tensors_no_vc_check", ())]
    values += getattr(node, "opaque_objects", ())
    for place in code.tangents:
        output = node._input_metadata[place]
        values.append(torch.empty(output.shape, dtype=output.dtype, device="meta"))
    inputs = [one for one in code.graph.nodes if one.op == "placeholder"]  # random states may follow
    if inputs[len(values) - len(code.tangents) : len(values)] != list(code.tangents.values()):
        raise Unreadable("torch_version")
    return dict(zip(inputs, values, strict=False))


@failing_as("torch_version")
def exits_of(node: Any, code: Code) -> list[tuple[fx.Node, tuple[Any, int]]]:
    """Each gradient that the compiled backward pass gives, with the autograd edge that takes it."""
    (results,) = next(iter(reversed(code.graph.nodes))).args
    wanted = [one for one, needed in zip(results, node.needs_input_grad, strict=True) if needed]
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return [(one, edge) for one, edge in zip(wanted, edges, strict=True) if one is not None]


@failing_as("torch_version")
def saved_by(node: Any, name: str) -> Any:
    """An argument or result of one of torch's own operations, or None if it has no such."""
    if (raw := getattr(node, f"_raw_saved_{name}", None)) is not None:
        return _plainly(node, f"_saved_{name}", [raw])
    value = getattr(node, f"_saved_{name}", None)
    return value - (1 << 64) if type(value) is int and value >> 63 == 1 else value  # it comes unsigned


@failing_as("torch_version")
def shape_into(node: Any) -> torch.Size:
    """Of an operation's first argument."""
    earlier, place = node.next_functions[0]
    return torch.Size(earlier._input_metadata[place].shape)


@failing_as("torch_version")
def flex_arguments(node: Any) -> dict[str, Any]:
    """Under the names that FlexAttention's backward operation has for them."""
    _unpacked(node)
    values = sys.modules["torch._higher_order_ops.utils"].saved_values(node)
    masks = len(values) - (sum(one.op == "placeholder" for one in node._mask_graph.graph.nodes) - 4)
    return {
        "query": values[0],
        "key": values[1],
        "logsumexp": values[4],
        "scale": node.scale,
        "fw_graph": node._fw_graph,
        "mask_graph": node._mask_graph,
        "score_mod_other_buffers": values[masks - node._score_mod_other_buffers_len : masks],
        "mask_mod_other_buffers": values[masks:],
    }


@failing_as("torch_version")
def flash_arguments(node: Any) -> dict[str, Any]:
    """Under the names that flash_attn's backward operation has for them."""
    query, key, _, _, sums, *rest = _unpacked(node)
    starts = [one for one in rest[:2] if one is not None and one.dtype is torch.int32] or [None]
    left, right = getattr(node, "window_size", (-1, -1))
    found = {"q": query, "k": key, "softmax_lse": sums, "cu_seqlens_q": starts[0], "cu_seqlens_k": starts[-1]}
    return dict(vars(node)) | found | {"window_size_left": left, "window_size_right": right}


def _unpacked(node: Any) -> Any:
    return _plainly(node, "saved_tensors", node._raw_saved_tensors)


def _plainly(node: Any, name: str, raws: list[Any]) -> Any:
    """A hook for saved tensors may run the forward pass again, or may be made for one call only."""
    if [one for one in raws if one.unpack_hook is not None]:
        raise Unreadable("not_saved")
    return failing_as("not_saved")(getattr)(node, name)  # an earlier backward pass may have freed them


def checked(value: Any) -> Any:
    """FSDP frees the memory of saved weights until backward needs them, and reading one would crash."""
    if not isinstance(value, Tensor):
        return value
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        raise Unreadable("sharded")
    if value.is_meta or (value.numel() and not value.untyped_storage().nbytes()):
        raise Unreadable("not_saved")
    return value.detach() if value.requires_grad else value


def schema_of(target: object) -> Any:
    """Of one of torch's operations, and None for anything else."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None
