"""FlexAttention and flash_attn, against float64.

Neither trains on a CPU. FlexAttention does once its check of the device is lifted. For flash_attn, a stand-in has
the names, the arguments and the saved tensors of its version 2.
"""

import math
from functools import partial

import pytest
import torch
from torch import Tensor

from tests.support.saved import ATTENTION, Model, see, tokens

pytestmark = [pytest.mark.extended, pytest.mark.skipif(torch.__version__ < "2.13", reason="not tried")]

LENGTH = 24
ROW, COLUMN = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
WAYS = pytest.mark.parametrize(
    "way", [lambda model: model, partial(torch.compile, backend="aot_eager")], ids=["eager", "compiled"]
)


def seen_and_true(attend, way, logits_of, sequences=2):
    model, batch = Model(attend, [4]), tokens(LENGTH)[:sequences]
    seen = see(model, way, [batch] * 3)
    block = model.blocks[0]
    query, key, _ = block.attention.split(block.norm(model.tokens(batch))).detach().double()
    logits = logits_of(query @ key.mT)
    visible = logits.isfinite().sum(-1)
    entropy = (torch.distributions.Categorical(logits=logits).entropy() / visible.log())[visible > 1].mean()
    true = {
        (one.series, "blocks.0.attention"): value.item()
        for one, value in zip(ATTENTION, (logits.max(), entropy), strict=True)
    }
    return seen.only(*ATTENTION), pytest.approx(true, rel=1e-3)


@WAYS
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_a_mask_and_a_bias(way, monkeypatch):
    from torch.nn.attention import flex_attention as flex

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    documents, slopes = COLUMN // 10, torch.tensor([0.5, 0.1])
    mask = flex.create_block_mask(
        lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]), None, None, LENGTH, LENGTH, "cpu"
    )

    def attend(query, key, value):
        return flex.flex_attention(
            query, key, value, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask, 0.4
        )

    hidden = (ROW < COLUMN) | (ROW // 10 != COLUMN // 10)
    bias = slopes[:, None, None] * (COLUMN - ROW)
    seen, true = seen_and_true(
        attend, way, lambda products: (0.4 * products + bias).masked_fill(hidden, -math.inf)
    )
    assert seen == true


def dense(q, k, v, starts, scale, window, bias):
    """Causal, with heads after positions. Gives the output and the log-sum-exp."""
    places = torch.arange(q.shape[-3])
    behind = places[:, None] - places
    hidden = (behind < 0) | (behind > (window if window >= 0 else math.inf))
    if starts is not None:
        sequence = torch.bucketize(places, starts, right=True)
        hidden = hidden | (sequence[:, None] != sequence)
    logits = (torch.einsum("...qhd,...khd->...hqk", q, k) * scale - bias * behind).masked_fill(
        hidden, -math.inf
    )
    return torch.einsum("...hqk,...khd->...qhd", logits.softmax(-1), v).contiguous(), logits.logsumexp(-1)


@torch.library.custom_op("stand_in::_flash_attn_backward", mutates_args=("dq", "dk", "dv"))
def flash_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
) -> None:
    for gradient in (dq, dk, dv):
        gradient.copy_(dout)  # no figure here depends on them


class FlashAttnFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, starts, window, bias):
        out, sums = dense(q, k, v, starts, 0.4, window, bias)
        ctx.save_for_backward(
            q, k, v, out, sums, *([] if starts is None else [starts] * 2), torch.zeros(2).long()
        )
        ctx.softmax_scale, ctx.causal, ctx.window_size = 0.4, True, (window, -1)
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, _, sums, *starts, _ = ctx.saved_tensors
        gradients = [torch.empty_like(one) for one in (q, k, v)]
        flash_backward(dout, q, k, v, sums, *gradients, *(starts or [None] * 2), 0.4, True, *ctx.window_size)
        return *gradients, None, None, None


def flash(query, key, value, starts=None, window=-1, bias=0):
    given = [one.transpose(1, 2) if starts is None else one[0].transpose(0, 1) for one in (query, key, value)]
    out = FlashAttnFunc.apply(*given, starts, window, bias)
    return (out if starts is None else out[None]).transpose(1, 2)


@WAYS
@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({"window": 5}, ROW - COLUMN > 5),
        ({"starts": torch.tensor([0, 10, 20, 24]).int()}, ROW // 10 != COLUMN // 10),
    ],
    ids=["a window", "packed sequences"],
)
def test_flash_attn(way, options, hidden):
    def logits_of(products):
        return (0.4 * products).masked_fill(hidden | (ROW < COLUMN), -math.inf)

    seen, true = seen_and_true(partial(flash, **options), way, logits_of, 1 if "starts" in options else 2)
    assert seen == true


def test_a_kernel_that_adds_to_its_logits_gives_no_figure():
    assert see(Model(partial(flash, bias=0.5), [4])).only(*ATTENTION) == {}
