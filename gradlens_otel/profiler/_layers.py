"""From a trace to the figures of each layer."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.profiler._records import ROOT, Layer, Timing
from gradlens_otel.profiler._replica import Replica
from gradlens_otel.profiler._trace import Tally, Trace
from gradlens_otel.tensors import bytes_of, tensors_in

# How many tensors like the parameter an optimizer keeps, for one that has not stepped yet.
_COPIES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "RMSprop": 1, "SGD": 0}


def layers_of(
    replica: Replica,
    trace: Trace,
    optimizer: Optimizer | None,
    timings: Mapping[str, Timing],
    samples: int | None,
) -> tuple[Layer, ...]:
    modules = dict(replica.model.named_modules(remove_duplicate=False))
    within: defaultdict[str, list[Tally]] = defaultdict(list)
    for name, tally in trace.tallies.items():
        parts = name.split(".") if name else []
        for depth in range(len(parts) + 1):
            within[".".join(parts[:depth])].append(tally)
    state_bytes = _state_bytes(replica, optimizer)
    trained = trace.backward_failure is None
    first_names: dict[int, str] = {}
    layers = []
    for name, module in modules.items():
        own, tallies, timing = trace.tallies.get(name, Tally()), within[name], timings.get(name)
        parameters = list(module.parameters())
        macs = sum(tally.macs for tally in tallies)
        training = macs + sum(tally.backward_macs for tally in tallies)
        states = [state_bytes(one) for one in parameters if one.grad is not None]
        memory = {
            "parameter_bytes": sum(map(bytes_of, parameters)),
            "buffer_bytes": sum(map(bytes_of, module.buffers())),
            "activation_bytes": sum(tally.activation_bytes for tally in tallies),
        }
        gradients = sum(bytes_of(one.grad) for one in parameters if one.grad is not None) if trained else None
        state = sum(filter(None, states)) if trained and None not in states else None
        first = first_names.setdefault(id(module), name)
        layer = Layer(
            name=name or ROOT,
            type=getattr(module, "original_name", type(module).__name__),
            depth=name.count(".") + bool(name),
            details=" ".join(module.extra_repr().split()),
            tensors=_tensors(module),
            same_as=None if first == name else first or ROOT,
            calls=own.calls,
            inputs=own.inputs,
            outputs=own.outputs,
            parameters=sum(one.numel() for one in parameters),
            trainable_parameters=sum(one.numel() for one in parameters if one.requires_grad),
            macs=macs,
            flops=2 * macs,
            training_macs=training if trained else None,
            training_flops=2 * training if trained else None,
            uncounted=tuple(sorted({operation for tally in tallies for operation in tally.uncounted})),
            output_bytes=sum(tally.output_bytes for tally in tallies),
            gradient_bytes=gradients,
            optimizer_bytes=state,
            training_bytes=None if state is None else sum(memory.values()) + (gradients or 0) + state,
            latency=timing.median if timing else None,
            latency_spread=timing.spread if timing else None,
            throughput=samples / timing.median if timing and timing.median and samples else None,
            **memory,
        )
        layers.append(layer)
    return tuple(layers)


def _tensors(module: nn.Module) -> str:
    return ", ".join(
        f"{name} {'x'.join(map(str, one.shape)) or 'scalar'}{'' if one.requires_grad else ' (frozen)'}"
        for name, one in module.named_parameters(recurse=False)
    )


def _state_bytes(replica: Replica, optimizer: Optimizer | None) -> Callable[[Tensor], int | None]:
    """The optimizer's state for a parameter, without step counters. AdamW's, if there is no optimizer."""
    if optimizer is None:
        return lambda parameter: 2 * bytes_of(parameter)
    groups = {id(one): group for group in optimizer.param_groups for one in group["params"]}

    def size(parameter: Tensor) -> int | None:
        original = replica.original(parameter)
        if (group := groups.get(id(original))) is None:
            return 0
        if state := optimizer.state.get(original):
            return sum(map(bytes_of, tensors_in({key: one for key, one in state.items() if key != "step"})))
        if (copies := _COPIES.get(type(optimizer).__name__)) is None:
            return None
        extras = sum(bool(group.get(option)) for option in ("momentum", "amsgrad", "centered"))
        return (copies + extras) * bytes_of(parameter)

    return size
