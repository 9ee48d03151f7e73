"""What compiled code saves for backward gives the figures of eager mode, or none and the reason."""

import contextlib
import gc
import re
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gradlens_otel import catalog
from gradlens_otel.collectors.signals import sampler
from gradlens_otel.torch_access.saved import insides
from tests.profiler.test_counts import Calls
from tests.support.device import Operations, fake_device
from tests.support.ranks import run_program, torchrun
from tests.support.saved import ATTENTION, Model, assert_as_eager, fused, see, tokens, written_out
from tests.support.training import python

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="its insides were not tried")
extended, slow = pytest.mark.extended, pytest.mark.slow
whole = partial(torch.compile, backend="aot_eager")


def by_block(model):
    for block in model.blocks:
        block.compile(backend="aot_eager")


def broken(query, key, value):
    torch._dynamo.graph_break()
    return fused(query, key, value)


def broken_before_softmax(query, key, value):
    logits = query @ key.mT * 0.3
    torch._dynamo.graph_break()
    return logits.softmax(-1) @ value


def padded(query, key, value):
    visible = torch.arange(key.shape[-2]) < 30 + torch.arange(len(key))[:, None, None, None]
    return F.scaled_dot_product_attention(query, key, value, visible)


def recomputed(model):
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def test_a_model_compiled_whole_has_every_figure():
    seen = assert_as_eager(Model, whole)
    assert seen.figures["dead_units", "blocks.1.mixture.down"] == 0.25
    assert seen.figures["attention_logit_max", "blocks.1.attention"] > 10
    assert {("sparsity", "head"), ("expert_load_max", "blocks.0.mixture")} <= seen.figures.keys()
    assert seen.flops > 0


@extended
@pytest.mark.parametrize(
    ("attend", "way"),
    [
        (written_out, by_block),
        (padded, lambda model: whole(lambda x: model(x))),
        (written_out, partial(torch.compile, backend="eager")),
        (broken, whole),
        (broken_before_softmax, lambda model: whole(lambda x: model(x))),
    ],
    ids=["by block", "in a function", "with no backward graph", "graph breaks", "a break inside attention"],
)
def test_other_ways_to_compile(attend, way):
    assert_as_eager(partial(Model, attend), way)


@extended
def test_autocast_and_sizes_that_change():
    batches = [tokens(length) for length in (40, 42, 41, 39)]
    seen = assert_as_eager(partial(Model, gains=[4]), whole, rel=0.01, batches=batches, autocast=True)
    assert seen.graphs == 2


@extended
@pytest.mark.parametrize("autocast", [False, True])
def test_attention_so_sharp_that_chances_underflow_has_the_same_entropy(autocast):
    seen = assert_as_eager(partial(Model, written_out, [20]), whole, rel=0.01, autocast=autocast)
    assert seen.figures["attention_logit_max", "blocks.0.attention"] > 300


@extended
def test_convolutions_and_a_first_layer_that_takes_data():
    def make():
        torch.manual_seed(0)
        layers = [nn.Conv1d(3, 8, 3), nn.ReLU(), nn.ConvTranspose1d(8, 4, 2, groups=2), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(39, 5), nn.ReLU(), nn.Linear(5, 1))

    seen = assert_as_eager(make, whole, batches=[torch.randn(64, 3, 40)] * 3)
    assert {layer for _, layer in seen.figures} == {"2", "4", "6"}


@extended
def test_a_compiled_function_inside_an_eager_model():
    eager, bare = see(Model()), see(Model(whole(fused)), enabled=False)
    seen = see(Model(whole(fused)))
    assert (seen.graphs, seen.weights) == (bare.graphs, bare.weights)
    assert (seen.figures, seen.flops) == (pytest.approx(eager.figures, rel=1e-4), pytest.approx(eager.flops))


@extended
@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_search_for_what_was_not_saved_compiles_nothing_again(where):
    def way(model):
        if where == "around":
            return torch.compile(lambda x: model(x), backend="eager")
        model.tokens.register_forward_hook(lambda _, __, output: doubled(output))

    def attend(*given):
        for _ in range(1):
            torch._dynamo.graph_break()  # in a loop, so that its callers run as they are written
        return written_out(*given, bias=torch.arange(40.0))

    doubled = whole(lambda x: 2 * x)
    models = [Model(attend, [1]) for _ in range(2)]
    for model in models:
        model.blocks[0].mixture = nn.Identity()
    seen, bare = (see(one, way, [tokens()] * 8, enabled=one is models[0]) for one in models)
    assert (seen.graphs, seen.weights, seen.reasons["attention"]) == (bare.graphs, bare.weights, "hidden")


def test_a_compiled_function_beside_a_model_that_saves_nothing():
    def beside(model):
        prepare = torch.compile(lambda x: x.clamp(min=0), backend="eager")
        return lambda x: checkpoint(model, prepare(x), use_reentrant=False)

    assert assert_as_eager(Model, beside).only(*ATTENTION)


@extended
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_what_checkpointing_does_not_save_is_absent(where):
    def outside(model):
        by_block(model)
        return lambda x: model.head(checkpoint(model.blocks, model.tokens(x), use_reentrant=False).relu())

    way = (lambda model: whole(recomputed(model))) if where == "inside" else outside
    longer = partial(see, batches=[tokens()] * 16)  # which dead units need, to be found in gradients
    eager, seen, bare = longer(Model()), longer(Model(), way), longer(Model(), way, enabled=False)
    assert (seen.graphs, seen.weights) == (bare.graphs, bare.weights)
    assert (seen.only(*ATTENTION), seen.reasons["attention"]) == ({}, "not_saved")
    assert seen.only(catalog.LAYER_SPARSITY) == {
        ("sparsity", "head"): pytest.approx(eager.figures["sparsity", "head"])
    }
    assert seen.figures["dead_units", "blocks.1.mixture.down"] == 0.25  # from its gradient
    assert (seen.flops, seen.reasons["mfu"]) == (
        (None, "not_saved") if way is outside else (pytest.approx(eager.flops), "")
    )


@extended
def test_logits_with_a_bias_that_is_not_saved_are_absent():
    seen = see(Model(partial(written_out, bias=torch.arange(40.0)), [1]), whole)
    assert (seen.only(*ATTENTION), seen.reasons["attention"]) == ({}, "")  # its router is read
    model = Model(partial(written_out, bias=torch.arange(40.0)), [1])
    model.blocks[0].mixture = nn.Identity()
    assert see(model, whole).reasons["attention"] == "hidden"


def test_the_chance_of_a_label_is_no_router():
    model = Calls(
        lambda m, x: m.head(x).log_softmax(-1).gather(-1, x[:, :1].long() * 0), head=nn.Linear(8, 6)
    )
    assert see(model, whole, [torch.randn(64, 8)] * 3).only(catalog.LAYER_EXPERT_LOAD) == {}


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda m, x: m.head(m.stem(x).detach()), "outside_autograd"),
        (lambda m, x: m.head(torch.fft.fft(m.stem(x)).real), "unknown_operation"),
    ],
)
def test_flops_that_the_backward_graph_does_not_show_are_absent(function, why):
    seen = see(Calls(function, stem=nn.Linear(8, 8), head=nn.Linear(8, 2)), whole, [torch.randn(4, 8)] * 3)
    assert (seen.flops, seen.reasons["mfu"]) == (None, why)


def test_a_frozen_layer_in_a_compiled_forward_is_not_left_out_of_the_flops():
    model = Calls(
        lambda m, x: m.head(m.stem(x)), stem=nn.Linear(8, 8).requires_grad_(False), head=nn.Linear(8, 2)
    )
    model.forward = whole(model.forward)
    seen = see(model, batches=[torch.randn(4, 8)] * 3)
    assert (seen.flops, seen.reasons["mfu"]) == (None, "outside_autograd")


@extended
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compiled_autograd_compiles_nothing_more():
    def graphs(enabled):
        with contextlib.ExitStack() as stack:
            switch = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
            seen = see(
                Model(gains=[1]), lambda one: stack.enter_context(switch) or whole(one), enabled=enabled
            )
        return seen, counters["compiled_autograd"]["captures"]

    (seen, captures), (bare, bare_captures) = graphs(True), graphs(False)
    assert (seen.graphs, seen.weights, captures) == (bare.graphs, bare.weights, bare_captures)
    assert (captures > 0, seen.flops, seen.reasons["mfu"]) == (True, None, "compiled")


def test_a_torch_whose_insides_differ_gives_the_reason():
    def changed(model):
        compiled = whole(model)

        def call(x):
            output = compiled(x)
            output.grad_fn._forward_cls._lazy_backward_info = None
            return output

        return call

    seen = see(Model(gains=[1]), changed)
    assert seen.reasons == {"attention": "torch_version", "mfu": "torch_version"}
    assert {series for series, _ in seen.figures} <= {"dead_units"}


@extended
def test_nothing_is_held_into_backward_and_no_device_is_waited_for(monkeypatch):
    held, alive, real = [], [], insides.inputs_of
    device, read = fake_device(monkeypatch), sampler.Sampler._read_saved

    def inputs_of(node, code):
        copies = {key: one.detach() for key, one in real(node, code).items()}  # which only we can hold
        held.extend(map(weakref.ref, copies.values()))
        return copies

    def read_saved(*arguments):
        read(*arguments)
        alive.extend(one for one in held if one() is not None)

    monkeypatch.setattr(insides, "inputs_of", inputs_of)
    monkeypatch.setattr(sampler.Sampler, "_read_saved", read_saved)
    gc.disable()
    try:
        seen = see(Model(written_out), whole)
    finally:
        gc.enable()
    assert seen.only(*ATTENTION)
    assert (len(held) > 100, alive, device.waits) == (True, [], [])


@slow
def test_only_a_sample_of_a_softmax_that_inductor_works_out_again_is_made():
    largest, real = [], sampler.Sampler._read_saved

    def read_saved(*arguments):
        with Operations() as operations:
            real(*arguments)
        largest.append(operations.most_bytes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler.Sampler, "_read_saved", read_saved)
        seen = see(Model(written_out, [1]), torch.compile, [tokens(512)] * 3, signals={"mfu": False})
    assert seen.only(*ATTENTION)
    assert 0 < largest[-1] <= 8 * 2 * 512 * 512 * 4 / 10  # at first, tensors on the meta device count too


@slow
def test_inductor_with_a_cold_cache_and_a_warm_one(tmp_path):
    script = """
        from functools import partial
        import torch
        from gradlens_otel.torch_access.saved import insides
        from tests.support.saved import Model, assert_as_eager, fused, written_out

        real = insides._from_cache
        insides._from_cache = lambda *given: print("warm") or real(*given)
        assert_as_eager(partial(Model, fused, [4]), torch.compile)
        assert_as_eager(partial(Model, written_out, [4]), partial(torch.compile, dynamic=True), 0.01, autocast=True)
    """
    for warm in (0, 2):
        result = python(script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert (result.returncode, result.stdout.count("warm")) == (0, warm), result.stderr[-3000:]


RANK = """
import os
from functools import partial
import torch
from torch.nn.parallel import DistributedDataParallel
from gradlens_otel.torch_access.saved import insides
from tests.support.saved import Model, assert_as_eager, see
from tests.support.sharding import fully_shard, init_device_mesh

programs, code_of = [], insides.code_of
insides.code_of = lambda node: programs.append(1) or code_of(node)
torch.distributed.init_process_group("gloo")
compiled = partial(torch.compile, backend=os.environ["BACKEND"])

def sharded(model, compile=False):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.blocks:
        if compile:
            block.compile(backend=os.environ["BACKEND"])
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)

torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1000  # so that this small model's graph is split
ddp = partial(DistributedDataParallel, bucket_cap_mb=0.004)
ways = [(ddp, lambda model: compiled(ddp(model))), (sharded, partial(sharded, compile=True))]
for eagerly, way in [*ways, (sharded, lambda model: compiled(sharded(model)))]:
    if torch.distributed.get_rank() == 0:
        assert_as_eager(Model, way, eagerly=eagerly)
        print("programs", len(programs), flush=True)
    else:
        for one, enabled in [(eagerly, True), (way, True), (way, False)]:
            see(Model(), one, enabled=enabled)
torch.distributed.destroy_process_group()
"""


@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_ddp_with_split_graphs_and_fsdp2(tmp_path, backend):
    (tmp_path / "rank.py").write_text(RANK)
    result, _ = run_program([*torchrun(2), "rank.py"], tmp_path, BACKEND=backend)
    assert result.returncode == 0, result.stderr[-4000:]
    under_ddp, _, in_all = map(int, re.findall(r"programs (\d+)", result.stdout))
    assert 1 < under_ddp < in_all
