"""Advice, given only where the trace shows that it applies."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim import Optimizer

from gradlens_otel.profiler._records import ROOT, Timing, Tip
from gradlens_otel.profiler._trace import Trace
from gradlens_otel.torch_access.hooks.internals import allows_tf32

_ALIGNMENT = 8  # elements of 16 bits in the 16 bytes that a tensor core loads
_SMALLEST = 16  # a narrower side is a picture's channels or a few classes, which padding would not speed up


def model_tips(model: nn.Module, trace: Trace, gpu: bool) -> Iterator[Tip]:
    """Layers that get the same advice share one tip."""
    found: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        tally = trace.tallies.get(name)
        if tally is None or not tally.calls:
            continue
        if gpu and (sizes := _misaligned(module)):
            found["tensor_cores", sizes].append(name or ROOT)
        if isinstance(module, _ConvNd) and module.groups == module.in_channels > 1:
            message = (
                "A depthwise convolution is bound by memory, so it takes longer than its few FLOPs suggest. "
                "Try channels_last, and torch.compile to fuse it with its neighbours."
            )
            found["depthwise", message].append(name or ROOT)
        readers = [modules.get(reader) if reader is not None else None for reader in tally.readers]
        if readers and _adds_bias(module, tally.outputs) and all(map(_subtracts_mean, readers)):
            fact = "Only a normalisation reads this output, and it subtracts the bias again."
            found["bias_before_norm", f"{fact} Pass bias=False."].append(name or ROOT)
    yield from (Tip(kind, tuple(names), message) for (kind, message), names in found.items())
    idle = [name for name, one in model.named_parameters() if one.requires_grad and one.grad is None]
    if idle and trace.backward_failure is None:
        message = (
            "No gradient arrives on this input, so this never learns, and DDP needs find_unused_parameters. "
            "If that is so for every input, remove or freeze it."
        )
        yield Tip("no_gradient", tuple(idle), message)
    if gpu and trace.precisions[torch.float32] > trace.precisions.total() / 2:
        remedy = "torch.autocast with bfloat16 puts them on faster tensor cores."
        yield Tip("mixed_precision", (), f"Most products run in float32. {remedy}")
        products = any(t.macs and not isinstance(modules[n], _ConvNd) for n, t in trace.tallies.items())
        if products and not allows_tf32(torch.backends.cuda.matmul):
            message = (
                "TF32 is off, so float32 matrix products use no tensor cores. "
                'From Ampere on, torch.set_float32_matmul_precision("high") turns it on.'
            )
            yield Tip("tf32", (), message)


def optimizer_tips(optimizer: Optimizer) -> Iterator[Tip]:
    settled = all(group.get("fused") or group.get("differentiable") for group in optimizer.param_groups)
    if "fused" in inspect.signature(kind := type(optimizer)).parameters and not settled:
        message = f"{kind.__name__} passes over the weights several times. fused=True does it once."
        yield Tip("fused_optimizer", (), message)


def loader_tips(loader: Any, seconds: float, step: Timing) -> Iterator[Tip]:
    workers = getattr(loader, "num_workers", None)
    # Without workers, loading and computing take turns, so the loader costs time long before it is the slower.
    if seconds > step.median * (0.25 if workers == 0 else 1):
        alone = workers == 0
        remedy = "Set num_workers above 0" if alone else "Add workers, or prepare the samples beforehand"
        taken = f"{seconds * 1000:.3g} ms a batch, and forward and backward {step.median * 1000:.3g} ms"
        yield Tip("data_loader", (), f"The loader takes {taken}, so the model waits for data. {remedy}.")


def _misaligned(module: nn.Module) -> str | None:
    if isinstance(module, _ConvNd) and module.groups > 1:
        return None
    names = ["in_features", "in1_features", "in2_features", "out_features", "in_channels", "out_channels"]
    names += ["head_dim", *(["input_size", "hidden_size"] if isinstance(module, nn.RNNBase) else [])]
    sizes = {name: size for name in names if isinstance(size := getattr(module, name, None), int)}
    wide = {name: size for name, size in sizes.items() if size > _SMALLEST and size % _ALIGNMENT}
    odd = [f"{name} from {size} to {size + -size % _ALIGNMENT}" for name, size in wide.items()]
    fact = f"Tensor cores are fastest on multiples of {_ALIGNMENT}."
    return f"{fact} Pad {', and '.join(odd)}." if odd else None


def _adds_bias(module: nn.Module, outputs: tuple[tuple[int, ...], ...]) -> bool:
    """Along the axis that a normalisation takes for the channels."""
    flat = isinstance(module, nn.Linear) and len(outputs) == 1 and len(outputs[0]) == 2
    return (flat or isinstance(module, _ConvNd)) and module.bias is not None


def _subtracts_mean(module: nn.Module | None) -> bool:
    """LayerNorm and GroupNorm average over several channels, so a bias survives them."""
    if isinstance(module, _BatchNorm | _InstanceNorm):
        return module.training or not module.track_running_stats
    return isinstance(module, nn.GroupNorm) and module.num_groups == module.num_channels
