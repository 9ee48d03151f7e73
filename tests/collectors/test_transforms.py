"""Tracing, copying or changing a model works as it does with no monitor, and spoils no figure."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from tests.support.device import fake_device
from tests.support.process import torchs_state
from tests.support.training import assert_norms, counting_backend, float64_norms, loss_of, mlp, serve, train
from tests.support.web import scrape

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.full((300, 8), 100.0)  # unlike any batch, so that it would show in the figures
EVERYTHING = {"activations_every": 1, "deep": "*", "peak_flops": 1e12}


def exported(model, **options):
    return torch.export.export(model, (X,), **options).graph_module.code


def with_backward(model, x):
    model(x).sum().backward()
    gradient = model[0].weight.grad
    model.zero_grad()
    return gradient


def faked(model):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return with_backward(model, torch.ones(5, 8)).shape


def total(weights, x, model):
    return functional_call(model, weights, (x,)).sum()


def saved(model):
    torch.save(model, file := io.BytesIO())
    return len(file.getvalue())


TRANSFORMS = {
    "export": lambda model: exported(model, strict=False),
    "symbolic trace": lambda model: torch.fx.symbolic_trace(nn.Sequential(model)).code,
    "make_fx": lambda model: make_fx(model)(X).code,
    "make_fx before dispatch": lambda model: make_fx(model, pre_dispatch=True)(X).code,
    "make_fx of a backward": lambda model: make_fx(lambda x: with_backward(model, x))(X).code,
    "fake tensors": faked,
    "meta": lambda model: copy.deepcopy(model).to("meta")(X.to("meta")).shape,
    "jit.trace": lambda model: torch.jit.trace(model, X, check_trace=False)(X).tolist(),
    "tracing for ONNX": lambda model: len(list(torch.jit._get_trace_graph(model, X)[0].nodes())),
    "jit.script": lambda model: torch.jit.script(model)(X).tolist(),
    "vmap": lambda model: vmap(model)(X).tolist(),
    "grad": lambda model: grad(total)(dict(model.named_parameters()), X, model)["0.bias"].tolist(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model))(X).tolist(),
    "save": saved,
    "quantize": lambda model: torch.ao.quantization.quantize_dynamic(model)(X).tolist(),
}


def figures(monitor):
    metrics = scrape(monitor.url)
    assert set(metrics.by("component", "gradlens_errors_total").values()) == {0}
    counted = bool(metrics.find("gradlens_model_flops_per_second"))
    return metrics.by("layer", "gradlens_layer_activation_rms"), counted, monitor.get_stats()


def outcome(transform, **settings):
    model = mlp()
    with serve(model, **settings) as monitor:
        train(model, monitor, 2)
        with torch.random.fork_rng(devices=[]):
            result = transform(model)
        train(model, monitor, 1)
        return result, monitor.url and figures(monitor)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_the_same_and_is_in_no_figure(name):
    unwatched, _ = outcome(TRANSFORMS[name], enabled=False)
    before = torchs_state()
    _, undisturbed = outcome(lambda model: None, **EVERYTHING)
    assert outcome(TRANSFORMS[name], **EVERYTHING) == (unwatched, undisturbed)
    assert torchs_state() == before


@pytest.mark.parametrize("watched", [False, True])
def test_a_strict_export_gives_the_same_and_puts_a_sample_off_by_one_step(watched):
    model = mlp()
    chosen = model if watched else nn.Linear(8, 2)
    expected, before = exported(chosen, strict=True), torchs_state()
    with serve(model, activations_every=100) as monitor:
        assert exported(chosen, strict=True) == expected
        train(model, monitor, 2)
        rms = scrape(monitor.url).by("layer", "gradlens_layer_activation_rms")
    if torch.__version__ >= "2.7":  # before that, an export looks like torch.compile
        assert len(rms) == 3
        assert max(rms.values()) < 2
    assert torchs_state() == before


@pytest.mark.parametrize("watched", [False, True])
def test_a_function_that_is_first_compiled_on_a_sampled_step_compiles_once(watched):
    backend, graphs, _ = counting_backend()
    model = mlp()
    inner = model if watched else mlp(1)
    compiled = torch.compile(lambda x: inner(x), backend=backend, fullgraph=True)
    with serve(model, activations_every=2) as monitor:
        for _ in range(4):
            compiled(X)
            train(model, monitor, 1)
    assert len(graphs) == 1


@pytest.mark.parametrize("hooked", ["module", "process", "guarded"])
def test_compiled_code_with_the_users_hooks_compiles_at_most_once_more(hooked):
    backend, graphs, runs = counting_backend()
    model, other = mlp(), mlp(1)
    compiled = torch.compile(lambda x: other(x), backend=backend, fullgraph=True)
    register = register_module_forward_hook if hooked == "process" else other[0].register_forward_hook
    with (
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=hooked != "guarded"),
        register(lambda _, __, output: output + 1 if isinstance(output, torch.Tensor) else None),
    ):
        expected = torch.compile(lambda x: other(x), backend="eager", fullgraph=True)(X)
        with serve(model, activations_every=2) as monitor:
            for _ in range(12):
                assert torch.equal(compiled(X), expected)
                train(model, monitor, 1)
    assert len(graphs) <= 2
    assert len(runs) == 12


def test_compiled_code_may_build_a_module_after_the_compiler_was_reset():
    model, other = mlp(), mlp(1)

    def forward(x):
        return nn.Sequential(other, nn.Tanh())(x)

    def attempt(_):
        torch.compiler.reset()
        return torch.compile(forward, backend="eager", fullgraph=torch.__version__ >= "2.6")(X).tolist()

    with serve(model):
        watched = attempt(model)
    assert watched == attempt(model)


class Descent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad * self.param_groups[0]["lr"])


@pytest.mark.skipif(torch.__version__ < "2.6", reason="no optimizer's step compiles whole")
def test_an_optimizers_step_compiles_whole():
    torch.compiler.reset()
    model = mlp()
    step = torch.compile(Descent(model.parameters(), {"lr": 0.1}).step, backend="eager", fullgraph=True)
    with serve(model) as monitor:
        loss_of(model).backward()
        step()
        monitor.log(1.0)
        assert_norms(monitor, float64_norms(model))


@pytest.mark.parametrize("kind", [torch.optim.SGD, Descent])
def test_a_compiled_step_that_may_break_its_graph_is_seen(kind):
    torch.compiler.reset()
    model = mlp()
    optimizer = kind(model.parameters(), 0.25 if kind is torch.optim.SGD else {"lr": 0.25})
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with serve(model) as monitor:
        train(model, monitor, 2, optimizer)
        assert scrape(monitor.url).value("gradlens_learning_rate") == 0.25


def wide():
    torch.manual_seed(0)
    sizes = (8, 16, 16, 16, 16, 4)
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))


def resize(*widths):
    def change(model):
        for layer, rows, columns in zip(model, (*widths, 4), (8, *widths), strict=True):
            layer.weight.data, layer.bias.data = torch.randn(rows, columns) / 4, torch.randn(rows)

    return change


def assign(model):
    model.load_state_dict({name: one.clone() for name, one in model.state_dict().items()}, assign=True)


CHANGES = {
    "shrink": resize(16, 5, 5, 16),
    "grow": resize(16, 40, 40, 16),
    "move units between layers": resize(8, 24, 16, 16),
    "replace": lambda model: model.__setitem__(1, nn.Linear(16, 16)),
    "prune": lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
    "parametrize": lambda model: parametrizations.weight_norm(model[1]),
    "assign": assign,
    "double": lambda model: model.double(),
}


@pytest.fixture(params=["host", "device"])
def anywhere(request, monkeypatch):
    if request.param == "device":
        fake_device(monkeypatch)


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("within_a_step", [False, True])
def test_a_changed_model_is_read_truly_with_no_error(name, within_a_step, anywhere):
    model = wide()
    with serve(model, **EVERYTHING) as monitor:
        train(model, monitor, 2)
        if within_a_step:
            loss_of(model).backward()
            torch.optim.SGD(model.parameters()).zero_grad()
        CHANGES[name](model)
        if within_a_step:
            monitor.log(1.0)
        for _ in range(2):
            model.zero_grad()
            loss_of(model, dtype=model[0].bias.dtype).backward()
            monitor.log(1.0)
        assert_norms(monitor, float64_norms(model))
        assert set(scrape(monitor.url).by("component", "gradlens_errors_total").values()) == {0}


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_of_fake_tensors_is_never_read(inside):
    with (fakes := FakeTensorMode()):
        model, x = mlp(), torch.ones(5, 8)
    with (
        fakes if inside else contextlib.nullcontext(),
        FlopCounterMode(display=False),
        serve(model, deep="*") as monitor,
    ):
        model(x).sum().backward()
        monitor.log(1.0)
        assert monitor.get_stats()["global_grad_norm"] is None


@pytest.mark.parametrize(
    "sizes", [[(0, 3, 1), (2, 3, 1)], [(4, 4, 4), (2, 6, 4)]], ids=["empty", "same total"]
)
def test_resizing_that_no_operation_refuses_is_noticed(sizes, anywhere):
    model = nn.ParameterList(map(torch.ones, sizes[0]))
    with serve(model) as monitor:
        for now in sizes:
            model.zero_grad()
            for parameter, size in zip(model, now, strict=True):
                parameter.data = torch.ones(size)
            sum(parameter.sum() for parameter in model).backward()
            monitor.log(1.0)
        assert_norms(monitor, float64_norms(model))
