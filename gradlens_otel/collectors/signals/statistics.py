"""The deep statistics of one tensor, as 0-d tensors on its device."""

import math

import torch
from torch import Tensor, nn

from gradlens_otel.collectors.signals.chunked import count, extremes, variance_and_mean

QUANTILES = {"p05": 0.05, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p95": 0.95}
MOST_SORTED = 1 << 18  # elements; a larger tensor's quantiles come from an even sample of this size

_CONVOLUTIONS = nn.modules.conv._ConvNd
_CHANNELS_FIRST = (nn.modules.batchnorm._NormBase, nn.GroupNorm)


def channel_axis(module: nn.Module, tensor: Tensor) -> int | None:
    """None if the kind of module does not tell."""
    if isinstance(module, _CONVOLUTIONS):
        return max(0, tensor.ndim - len(module.kernel_size) - 1)
    if isinstance(module, _CHANNELS_FIRST):
        return min(1, tensor.ndim - 1)
    return tensor.ndim - 1 if module._parameters else None


def widened(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=copy)


def coprime_stride(stride: int, size: int) -> int:
    """The first from `stride` on with which a sample meets every row and column alike."""
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride


def sample_of(tensor: Tensor) -> Tensor:
    stride = coprime_stride(math.ceil(tensor.numel() / MOST_SORTED), tensor.numel())
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor.take(torch.arange(0, tensor.numel(), stride, device=tensor.device))


def statistics_of(tensor: Tensor, channel: int, has_positions: bool) -> dict[str, Tensor]:
    size = tensor.numel()
    low, high = map(widened, extremes(tensor))
    # Squares of 1e-25 or 1e20 do not fit float32, and those are the cases that people look for.
    unit = torch.maximum(low.abs(), high.abs()).clamp(min=torch.finfo(low.dtype).tiny)
    variance, mean = variance_and_mean(tensor, unit)
    positive, negative = count(lambda x: x > 0, tensor), count(lambda x: x < 0, tensor)
    found = {
        "mean": mean * unit,
        "std": variance.sqrt() * unit,
        "min": low,
        "max": high,
        "rms": (variance + mean.square()).sqrt() * unit,
        **{name: value + (low - low) for name, value in _quantiles(widened(sample_of(tensor))).items()},
        "zero_share": count(lambda x: x == 0, tensor) / size,
        "sign_balance": (positive - negative) / (positive + negative).clamp(min=1),
    }
    if tensor.ndim > 1:
        by_channel = tensor.movedim(channel, -1)
        found["dead_channels"] = _dead_share(by_channel, list(range(tensor.ndim - 1)))
        if has_positions and tensor.ndim > 2 and channel:
            found["dead_positions"] = _dead_share(by_channel, [0, -1])
    return found


def implicit_rate(change: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    """Of minus the change over the gradient, where that is finite: what plain SGD's rate would have been."""
    rates = -change / gradient
    rates = torch.where(rates.isfinite(), rates, torch.nan)
    return {"rms": rates.square().nanmean().sqrt(), **_quantiles(rates)}


def _dead_share(tensor: Tensor, axes: list[int]) -> Tensor:
    return ((tensor.amin(axes) == 0) & (tensor.amax(axes) == 0)).float().mean()


def _quantiles(values: Tensor) -> dict[str, Tensor]:
    """They leave NaN out. Interpolated by hand, since torch's function waits for the device."""
    ordered = values.sort().values  # NaN goes last
    last = (torch.count_nonzero(~values.isnan()) - 1).clamp(min=0)
    places = torch.stack([last.to(values.dtype) * share for share in QUANTILES.values()])
    below, above = ordered[places.floor().long()], ordered[places.ceil().long()]
    return dict(zip(QUANTILES, torch.lerp(below, above, places.frac()).unbind(), strict=True))
