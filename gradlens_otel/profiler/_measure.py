"""`profile`: the passes that it runs, in order."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradlens_otel.profiler import _tips
from gradlens_otel.profiler._layers import layers_of
from gradlens_otel.profiler._records import ProfileError, Timing
from gradlens_otel.profiler._replica import Replica
from gradlens_otel.profiler._result import Profile
from gradlens_otel.profiler._running import Example, isolated
from gradlens_otel.profiler._timing import Bench, seconds_per_batch
from gradlens_otel.profiler._trace import Trace
from gradlens_otel.tensors import tensors_in


def profile(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Optimizer | None = None,
    latency: bool = False,
    warmup: int = 5,
    repeats: int = 20,
    loader: Iterable[Any] | None = None,
    gpu: bool | None = None,
) -> Profile:
    """Count what `model(*args, **kwargs)` costs, and leave the model as it was.

    `args` that is no tuple or list is the only argument. `optimizer` is read, for its state's size and for tips.
    `latency` times the model, and `loader` is timed against it. `gpu` says whether tips for a GPU apply; by
    default they do unless the model is on the CPU.
    """
    _check(model, kwargs, optimizer, warmup, repeats)
    example = Example(tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {}))
    tensors = tensors_in(example)
    devices = {one.device.type for one in (*model.parameters(), *model.buffers()) or tensors}
    timed = latency or loader is not None
    if timed and "meta" in devices:
        raise ProfileError("A model on the meta device computes nothing, so it cannot be timed.")
    batch = next((one for one in tensors if one.dim() and not one.is_nested), None)
    samples = None if batch is None else batch.shape[0]
    tokens = None if batch is None or batch.is_floating_point() else batch.numel()
    timings: dict[str, Timing] = {}
    step = None
    with isolated():
        replica = Replica(model)
        trace = Trace(replica.model)
        try:
            trace.run(example, meta=devices == {"meta"})
        except ProfileError as error:
            if example.args and all(type(one) is int for one in example.args):
                error.add_note(f"Give tensors, not a shape: torch.randn{tuple(example.args)}.")
            raise
        tips = list(_tips.model_tips(replica.model, trace, bool(devices - {"cpu"}) if gpu is None else gpu))
        if optimizer is not None:
            tips += _tips.optimizer_tips(optimizer)
        if timed:
            bench = Bench(_for_timing(model, trace), example, warmup, repeats)
            step = bench.training_step() if trace.backward_failure is None else None
            timings = bench.inference() if latency else {}
            if loader is not None and step is not None:
                tips += _tips.loader_tips(loader, seconds_per_batch(loader, repeats), step)
    notes = []
    if trace.backward_failure:
        notes.append(f"Training figures are absent, since backward failed: {trace.backward_failure}")
    if timed and replica.was_compiled:
        notes.append("The times are those of the model without torch.compile.")
    layers = layers_of(replica, trace, optimizer, timings, samples)
    return Profile(layers, tuple(tips), tuple(notes), ", ".join(sorted(devices)), samples, tokens, step)


def _for_timing(model: nn.Module, trace: Trace) -> nn.Module:
    """Timed passes run without the dispatch mode that undoes writes to the shared weights."""
    replica = Replica(model).model
    if trace.writes_weights:
        for parameter in replica.parameters():
            parameter.data = parameter.data.clone()
    return replica


def _check(model: object, kwargs: object, optimizer: object, warmup: object, repeats: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile() needs a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}. Put arguments in one tuple.")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}.")
    for name, value, least in (("warmup", warmup, 0), ("repeats", repeats, 1)):
        if not isinstance(value, int) or value < least:
            raise ProfileError(f"{name} must be a whole number of at least {least}, not {value!r}.")
