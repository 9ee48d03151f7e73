"""Counts against formulas worked out here, and against published figures."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlens_otel as gl
from tests.support.training import python


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def encoder(dropout=0.0):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True), 2)


ENCODER = 2 * (64 * (4 * 32 * 32 + 2 * 32 * 64) + 2 * 4 * 16 * 16 * 32)

# The model, its input's shape, its MACs, and the part of them whose input needs no gradient.
CASES = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)),
        (32, 8),
        32 * 192,
        32 * 128,
    ),
    "grouped": (lambda: nn.Conv2d(8, 12, 3, 2, groups=4), (2, 8, 9, 9), 2 * 12 * 16 * 2 * 9, None),
    "depthwise": (
        lambda: nn.Sequential(nn.Conv1d(2, 8, 1), nn.Conv1d(8, 8, 3, groups=8)),
        (2, 2, 10),
        2 * 10 * 16 + 2 * 8 * 8 * 3,
        2 * 10 * 16,
    ),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 5, 5), 2 * 4 * 25 * 3 * 9, None),
    "twice": (lambda: nn.Sequential(*[nn.Linear(8, 8)] * 2), (3, 5, 8), 2 * 15 * 64, 15 * 64),
    "encoder": (encoder, (4, 16, 32), ENCODER, 64 * 3 * 32 * 32),
    "encoder with dropout": (lambda: encoder(0.1), (4, 16, 32), ENCODER, 64 * 3 * 32 * 32),
    # Neither the input nor the first state needs a gradient.
    "lstm": (
        lambda: nn.LSTM(10, 6, 2, bidirectional=True),
        (7, 3, 10),
        2 * 21 * 24 * ((10 + 6) + (12 + 6)),
        2 * 21 * 24 * 10 + 4 * 3 * 24 * 6,
    ),
    "gru": (lambda: nn.GRU(10, 6, batch_first=True), (3, 7, 10), 21 * 18 * 16, 21 * 18 * 10 + 3 * 18 * 6),
    "functional": (
        lambda: Calls(
            lambda m, x: torch.einsum("bi,ij->bj", x, m.w) @ m.w[:, :1], w=nn.Parameter(torch.ones(8, 8))
        ),
        (5, 8),
        5 * 64 + 5 * 8,
        5 * 64,
    ),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_counts_equal_the_formulas(case, training, device):
    make, shape, macs, spared = CASES[case]
    with torch.no_grad():
        result = gl.profile(make().train(training).to(device), torch.randn(shape))
    assert (result.macs, result.flops, result.uncounted) == (macs, 2 * macs, ())
    assert result.training_flops == 2 * (3 * macs - (macs if spared is None else spared))


def test_a_frozen_encoder_is_not_hidden_by_the_fused_path():
    result = gl.profile(encoder().eval().requires_grad_(False), torch.randn(4, 16, 32))
    assert (result.macs, result.training_macs, result.trainable_parameters) == (ENCODER, ENCODER, 0)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_attention_with_shared_heads_and_a_frozen_key(device):
    query, key, value = (
        torch.randn(2, heads, length, 8, device=device) for heads, length in [(4, 5), (2, 7), (2, 7)]
    )
    model = Calls(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True))
    result = gl.profile(model, (query.requires_grad_(), key, value))
    one_product = 2 * 4 * 5 * 7 * 8
    assert (result.macs, result.training_macs) == (2 * one_product, 4 * one_product)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_saves_memory_and_adds_no_flops(reentrant):
    def parts():
        return {
            "stem": nn.Linear(8, 8),
            "block": nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)),
        }

    x = torch.randn(4, 8)
    plain = gl.profile(Calls(lambda m, x: m.block(m.stem(x)), **parts()), x)
    saving = gl.profile(
        Calls(lambda m, x: checkpoint(m.block, m.stem(x), use_reentrant=reentrant), **parts()), x
    )
    assert [one.training_macs for one in saving.layers] == [one.training_macs for one in plain.layers]
    assert saving["block.0"].training_macs == 3 * 4 * 8 * 64
    assert (plain.layers[0].activation_bytes, saving.layers[0].activation_bytes) == (
        16 * (8 + 8 + 64),
        16 * 16,
    )


def test_tied_weights_count_once_and_each_layer_has_its_own_work():
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100, bias=False))
    model[1].weight = model[0].weight
    result = gl.profile(model, torch.ones(2, 5, dtype=torch.long))
    assert [(one.parameters, one.macs) for one in result.layers] == [(1600, 16000), (1600, 0), (1600, 16000)]
    assert (result["1"].inputs, result["1"].outputs) == (((2, 5, 16),), ((2, 5, 100),))
    assert (result.training_flops_per_token, result.training_flops_per_sample) == (6 * 1600, 30 * 1600)


def test_a_shared_module_is_charged_to_its_caller():
    shared = nn.Linear(4, 4)
    result = gl.profile(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)), torch.randn(1, 4))
    assert [one.macs for one in result.layers] == [32, 16, 16, 16, 16]
    assert (result.parameters, result["1.0"].same_as) == (20, "0.0")


def test_operations_without_a_formula_are_listed():
    odd = Calls(lambda m, x: torch.linalg.inv(x) + torch.fft.fft(x).real + x.to_sparse() @ x)
    result = gl.profile(nn.Sequential(nn.Linear(4, 4), odd), torch.randn(4, 4))
    assert {"aten._fft_r2c", "aten.linalg_inv_ex", "aten.mm"} <= set(result["1"].uncounted)
    assert result["0"].uncounted == ()
    assert "aten._fft_r2c" in str(result)


def test_bilinear_and_inference_mode():
    assert gl.profile(nn.Bilinear(3, 4, 5), (torch.randn(2, 3), torch.randn(2, 4))).macs == 2 * 3 * 4 * 5
    model = Calls(torch.inference_mode()(lambda m, x: m.layer(x)), layer=nn.Linear(8, 4))
    with torch.inference_mode():
        assert gl.profile(model, torch.randn(2, 8)).macs == 64


@pytest.mark.parametrize(
    "make",
    [
        None,
        torch.optim.AdamW,
        lambda p: torch.optim.SGD(p, momentum=0.9),
        lambda p: torch.optim.Adam(p, amsgrad=True),
    ],
)
def test_memory(make):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 4, bias=False))
    model.register_buffer("table", torch.zeros(5, dtype=torch.float16))
    model[0].bias.requires_grad = False
    x, optimizer = torch.randn(32, 8), make and make(model.parameters())
    whole = gl.profile(model, x, optimizer=optimizer).layers[0]
    assert (whole.parameter_bytes, whole.buffer_bytes, whole.gradient_bytes) == (4 * 208, 10, 4 * 192)
    assert (whole.output_bytes, whole.activation_bytes) == (4 * 32 * (16 + 4), 4 * 32 * (8 + 16))
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    real = sum(one.nbytes for state in optimizer.state.values() for one in state.values() if one.dim())
    assert (
        whole.optimizer_bytes == real == gl.profile(model, x, optimizer=optimizer).layers[0].optimizer_bytes
    )
    assert whole.training_bytes == 4 * 208 + 10 + 4 * 192 + 4 * 32 * 24 + real


@pytest.mark.parametrize(
    ("name", "parameters", "macs"), [("resnet50", 25.6e6, 4.09e9), ("vit_b16", 86.6e6, 17.6e9)]
)
def test_published_figures(name, parameters, macs):
    from benchmarks import counters

    make = getattr(counters, name)
    with torch.device("meta"):
        result = gl.profile(*make())
    assert (result.parameters, result.macs) == pytest.approx((parameters, macs), rel=0.005)
    assert result.uncounted == ()


def test_gpt2_equals_the_closed_formula():
    from benchmarks.counters import gpt2

    with torch.device("meta"):
        result = gl.profile(*gpt2())
    weights = 124_439_808 - 1024 * 768  # the usual N leaves out the positions
    assert result.parameters == 124_439_808
    assert result.training_flops_per_token == pytest.approx(6 * weights + 12 * 12 * 768 * 1024, rel=0.002)
    assert result.uncounted == ()


def test_a_7b_model_is_counted_in_little_memory():
    done = python("""
        import psutil, torch, gradlens_otel as gl
        from benchmarks.counters import llama_7b
        with torch.device("meta"):
            example = llama_7b()
        result = gl.profile(*example)
        print(result.parameters, result.macs, psutil.Process().memory_info().rss < 2e9, result.uncounted)
    """)
    per_token = 32 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 2048 * 4096) + 4096 * 32000
    parameters, macs, *rest = done.stdout.split() or [done.stderr]
    assert (int(parameters), rest) == (6_738_415_616, ["True", "()"])
    assert int(macs) == pytest.approx(2048 * per_token, rel=1e-6)


@pytest.mark.parametrize("padded", [True, False])
def test_a_model_that_looks_at_its_mask_works_on_the_meta_device(padded):
    import transformers as hf

    config = hf.BertConfig(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_hidden_layers=2)
    batch = {"input_ids": torch.ones(2, 16, dtype=torch.long), "attention_mask": torch.ones(2, 16).long()}
    batch["attention_mask"][0, 8:] = not padded
    real, meta = (gl.profile(hf.BertModel(config).to(device), kwargs=batch) for device in ("cpu", "meta"))
    assert meta.macs == 2 * (32 * (4 * 32 * 32 + 2 * 32 * 48) + 2 * 2 * 16 * 16 * 32) + 2 * 32 * 32
    assert meta.training_macs == real.training_macs


def test_a_value_that_depends_on_meta_weights_is_not_made_up():
    def forward(model, ids):
        total = torch.zeros(2, device=ids.device)
        total[:1] += model.weight
        return total.sum().item()

    with pytest.raises(ValueError, match="meta device tensors have no values"):
        gl.profile(Calls(forward, weight=nn.Parameter(torch.ones(1, device="meta"))), torch.arange(2))
