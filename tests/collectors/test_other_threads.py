"""Other threads behave as they do with no monitor, and what they do stays out of its figures."""

import contextlib
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import gradlens_otel as gl
from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.integrations.ray import monitored
from tests.support.process import on_another_thread, torchs_state
from tests.support.training import counting_backend, loss_of, mlp, serve, train, watch
from tests.support.web import scrape

SETTINGS = {"serve": False, "store": False}


class Gate:
    """Called on another thread, it holds that thread there for the length of a `with` block."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def __call__(self, *_):
        if threading.current_thread() is not threading.main_thread():
            self._reached.set()
            self._open.wait(60)

    @contextlib.contextmanager
    def holding(self, work):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            try:
                assert self._reached.wait(60)
                yield
            finally:
                self._open.set()
            result.result(60)


def step_an_optimizer():
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()


def build_a_module():
    nn.Sequential(nn.ReLU())


def fail_in_a_forward():
    with pytest.raises(NotImplementedError):
        nn.Module()()


LOOPS = [
    (register_optimizer_step_post_hook, step_an_optimizer),
    (modules.register_module_module_registration_hook, build_a_module),
    (lambda hook: modules.register_module_forward_hook(hook, always_call=True), fail_in_a_forward),
]


@pytest.mark.parametrize(("register", "work"), LOOPS)
def test_a_monitor_opens_while_a_thread_is_among_the_users_hooks(register, work):
    gate, model = Gate(), mlp()
    with register(gate), register(lambda *_: None), contextlib.ExitStack() as stack:
        with gate.holding(work):
            monitor = stack.enter_context(serve(model))
        train(model, monitor, 1)
        metrics = scrape(monitor.url)
    assert metrics.find("gradlens_learning_rate")
    assert metrics.find("gradlens_layer_activation_rms")


@pytest.mark.parametrize(("register", "work"), LOOPS)
@pytest.mark.parametrize("monitor_first", [False, True])
def test_a_monitor_closes_while_a_thread_is_among_the_users_hooks(register, work, monitor_first):
    step_an_optimizer()  # which imports the compiler, and that adds filters
    gate, calls, before = Gate(), [], torchs_state()
    monitor = watch(mlp()) if monitor_first else None
    with register(gate), register(lambda *_: calls.append(1)):
        monitor = monitor or watch(mlp())
        calls.clear()
        with gate.holding(work):
            monitor.close()
        work()
    work()
    assert len(calls) == 2
    assert torchs_state() == before


def test_monitors_come_and_go_while_a_thread_is_inside_anothers_hook():
    gate = Gate()

    class SlowRate:
        def __float__(self):
            gate()
            return 0.1

    class Idle(torch.optim.Optimizer):
        def step(self):
            pass

    model = mlp()
    with (
        watch(model),
        watch(mlp()) as second,
        gate.holding(Idle(model.parameters(), {"lr": SlowRate()}).step),
    ):
        second.close()
        with watch(mlp()):
            pass


def test_hooks_come_and_go_while_a_thread_compiles_and_it_compiles_once():
    backend, graphs, _ = counting_backend()
    gate, model, other = Gate(), mlp(), mlp(1)
    compiled = torch.compile(other, backend=lambda *given: gate() or backend(*given), fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with serve(model, activations_every=2) as monitor:
        with gate.holding(lambda: loss_of(compiled)):
            train(model, monitor, 3, optimizer)
        for _ in range(3):
            train(model, monitor, 1, optimizer)
            loss_of(compiled)
        assert scrape(monitor.url).find("gradlens_layer_activation_rms")
    assert len(graphs) == 1


def test_a_compiled_model_does_not_warn_of_our_hook_but_does_of_the_users():
    compiled = torch.compile(mlp(), backend="eager")
    loss_of(compiled)
    filters = list(warnings.filters)
    with watch(mlp()):
        assert warnings.filters == filters
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            loss_of(compiled)
        if hasattr(modules, "_has_any_global_hook"):
            with modules.register_module_forward_hook(lambda *_: None), pytest.warns(match="global hooks"):
                loss_of(compiled)


def figures_beside(visit):
    model = mlp()
    with serve(model, activations_every=1, deep="*", peak_flops=1e12) as monitor:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            on_another_thread(lambda: visit(model))
            train(model, monitor, 1, optimizer)
        rms = scrape(monitor.url).by("layer", "gradlens_layer_activation_rms")
        return rms, monitor.get_stats()


def saliency(model):
    x = torch.full((300, 8), 1e3, requires_grad=True)
    torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)


@pytest.mark.parametrize("visit", [lambda model: model(torch.full((300, 8), 1e3)), saliency])
def test_another_threads_calls_of_the_model_are_in_no_figure(visit):
    rms, stats = figures_beside(lambda model: None)
    assert rms
    assert stats["statistics"]
    assert figures_beside(visit) == (rms, stats)


def test_a_thread_that_serves_the_model_hides_no_stall():
    model, deadline = mlp(), time.monotonic() + 20
    with watch(model, stall_after=0.2) as monitor:
        train(model, monitor, 2)

        def answer():
            while not monitor.incidents() and time.monotonic() < deadline:
                loss_of(model)
                time.sleep(0.005)

        on_another_thread(answer)
    assert [one.kind for one in monitor.incidents()] == ["stall"]


def test_a_frozen_parameter_is_never_thawed_and_is_read_once_the_user_thaws_it():
    model, changes = mlp(), []

    class Telling(nn.Parameter):
        def __setattr__(self, name, value):
            changes.append(name)
            super().__setattr__(name, value)

    model.requires_grad_(False)
    model[0].weight = Telling(model[0].weight.data, requires_grad=False)
    with watch(model) as monitor:
        assert "requires_grad" not in changes
        model[2].bias.requires_grad_()
        train(model, monitor, 1)
        assert list(monitor.get_stats()["grad_norm"]) == ["2.bias"]


def test_the_tools_see_their_own_thread_only():
    model, x = mlp(), torch.randn(64, 8)

    def step(*_):
        on_another_thread(lambda: model(torch.full((7, 8), torch.nan)))
        return model(x).sum()

    assert not gl.diagnose(model, step)
    assert {units.rows for units in gl.audit_dead_units(model, [x], step).values()} == {64}


def test_an_unchanged_loop_logs_no_other_threads_loss_or_step():
    model, other, losses = mlp(), mlp(1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with contextlib.closing(AutoInstrumenter(SETTINGS)) as automatic:
        monitor = automatic.start(model, [optimizer]).monitor
        theirs = torch.optim.SGD(other.parameters(), lr=0.01)
        for _ in range(3):
            losses.append(loss_of(model))
            losses[-1].backward()
            on_another_thread(lambda: (loss_of(other).backward(), theirs.step(), theirs.step()))
            optimizer.step()
    assert monitor.get_history()["loss"] == [loss.item() for loss in losses]


def test_an_unchanged_loop_is_followed_to_the_thread_that_trains():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with contextlib.closing(AutoInstrumenter(SETTINGS)) as automatic:
        monitor = automatic.start(model, [optimizer]).monitor
        on_another_thread(lambda: [(loss_of(model).backward(), optimizer.step()) for _ in range(3)])
    assert len(monitor.get_history()["loss"]) == 2  # the first step shows the thread


def test_loops_that_end_in_any_order_leave_no_patch():
    gate, before = Gate(), torchs_state()
    with contextlib.ExitStack() as first:
        first.enter_context(gate.holding(monitored(gate, **SETTINGS)))
        monitored(first.close, **SETTINGS)()
    assert torchs_state() == before
