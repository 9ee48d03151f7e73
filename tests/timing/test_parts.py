"""Each part of a step gets the time that was spent in it, or is absent."""

import gc
import signal
import threading
import warnings

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from tests.support.process import torchs_state
from tests.support.training import counting_backend, mlp, serve, train, watch
from tests.support.web import scrape
from tests.timing.conftest import USUAL, per_step


def test_the_parts_are_in_the_call_the_metrics_and_the_store(job, tmp_path):
    before = torchs_state()
    with serve(job.model, store=True, directory=tmp_path) as monitor:
        job.train(monitor, 11)
        live, metrics = monitor.timing(), scrape(monitor.url)
    assert torchs_state() == before
    assert (per_step(live), live.step_seconds, live.steps) == (USUAL, 31, 10)
    served = metrics.by("part", "gradlens_step_part_seconds_total")
    assert {part: served[part] / 10 for part in USUAL} == USUAL
    run = gl.open_run(monitor.directory)
    assert (per_step(run.timing()), run.timing().step_seconds) == (USUAL, 31)
    assert {part: run.steps()[f"{part}_seconds"][-1] for part in USUAL} == USUAL


def test_a_resumed_run_adds_up_its_attempts(job, tmp_path):
    for first in (1, 12):
        with watch(job.model, store=True, directory=tmp_path, run="again") as monitor:
            monitor.log(1.0, step=first)
            job.train(monitor, 10)
    assert gl.open_run(monitor.directory).timing().seconds["backward"] == 20 * USUAL["backward"]


def test_accumulation_and_a_batch_that_is_fetched_before_backward(job):
    batches = iter(job.loader(100))
    with watch(job.model) as monitor:
        x = next(batches)
        for _ in range(5):
            for _ in range(3):
                loss, x = job.model(x), next(batches)
                loss.backward()
                job.spend("other")
            job.optimizer.step()
            monitor.log(loss)
    assert per_step(monitor.timing()) == {part: 3 * one for part, one in USUAL.items()} | {"optimizer": 8}


def test_a_closure_is_not_the_optimizers_time(job):
    with watch(job.model) as monitor:
        for x in job.loader(5):
            loss = job.optimizer.step(lambda x=x: (loss := job.model(x)).backward() or loss)
            job.spend("other")
            monitor.log(loss)
    assert per_step(monitor.timing()) == USUAL


def test_a_gradient_penalty_and_recomputation_count_where_they_run(job):
    def forward(x):
        loss = job.model(x)
        torch.autograd.grad(job.model.last(x.requires_grad_()).sum(), x, create_graph=True)
        job.sleep(0.5)
        return loss + torch.utils.checkpoint.checkpoint(job.model, x, use_reentrant=True)

    with watch(job.model) as monitor:
        job.train(monitor, 5, forward)
    assert per_step(monitor.timing()) == USUAL | {"forward": 2 + 0.5 + 2, "backward": 4 + 2 + 4}


@pytest.mark.parametrize("way", ["wrapper", "in_place", "function", "block"])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_model_has_its_parts_and_no_more_graphs(job, way, hooked):
    if hooked:  # which has dynamo put a guard on the global hooks
        job.model.last.register_forward_pre_hook(lambda *_: None)

    def graphs_and_timing(enabled):
        backend, graphs, _ = counting_backend()
        model = forward = job.model
        model._compiled_call_impl = model.first._compiled_call_impl = None
        if way == "wrapper":
            forward = torch.compile(model, backend=backend)
        elif way == "function":
            forward = torch.compile(lambda x: 2 * model(x), backend=backend, fullgraph=True)
        else:
            (model if way == "in_place" else model.first).compile(backend=backend)
        with watch(model, enabled=enabled) as monitor, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*global hooks")
            for _ in range(2):
                job.train(monitor, 25, forward)
                model.eval()
                with torch.no_grad():
                    forward(torch.randn(4, 8))
                model.train()
        return len(graphs), monitor.timing()

    (bare, _), (watched, timing) = graphs_and_timing(False), graphs_and_timing(True)
    assert watched == bare
    assert per_step(timing) == pytest.approx(USUAL | {"eval": 4 / 49}, rel=0.03)


def test_what_cannot_be_told_apart_is_absent(job):
    def without_a_module(x):
        return torch.ops.job.spend(x @ job.model.first.weight).sum()

    with watch(job.model) as monitor:
        job.train(monitor, 5, without_a_module)
    timing = monitor.timing()
    assert (per_step(timing), timing.step_seconds) == ({"data": 1, "backward": 4, "optimizer": 8}, 31)
    assert (timing.bottleneck, "not told apart" in str(timing)) == (None, True)


def test_another_threads_work_is_no_part_of_the_step(job):
    def elsewhere():
        train(other := mlp(), watch(other, enabled=False), 1)
        with torch.no_grad():
            job.model.first(next(iter(torch.utils.data.DataLoader(torch.randn(4, 8)))))

    with watch(job.model) as monitor:
        for x in job.loader(5):
            (thread := threading.Thread(target=elsewhere)).start()
            thread.join()
            job.sleep(0.5)
            job.step(monitor, x)
    assert per_step(monitor.timing()) == USUAL | {"other": 16.5}


@pytest.mark.parametrize("with_loader", [False, True])
def test_evaluation_is_found(job, with_loader):
    with watch(job.model) as monitor:
        for _ in range(3):
            job.train(monitor, 5)
            job.model.eval()
            for x in job.loader(7) if with_loader else torch.randn(7, 4, 8):
                with torch.no_grad():
                    job.model(x)
                job.sleep(0.25)
            job.model.train()
            with monitor.phase("forward"):
                job.sleep(100)
    timing = monitor.timing()
    assert (timing.seconds["eval"], timing.seconds["forward phase"]) == (21 * (2.25 + with_loader), 300)
    assert {part: per_step(timing)[part] for part in USUAL} == USUAL


@pytest.mark.parametrize("kind", ["pseudo-labels", "acting", "trained in eval mode"])
def test_a_pass_without_gradients_is_not_always_an_evaluation(job, kind):
    job.model.train(kind != "trained in eval mode")
    with watch(job.model, training="reinforcement" if kind == "acting" else None) as monitor:
        for number, x in enumerate(job.loader(40)):
            if number % 10 == 5 or kind == "pseudo-labels":
                mode = job.model.training
                with torch.no_grad():
                    job.model.eval()(x)
                job.model.train(mode)
            job.step(monitor, x)
    assert monitor.timing().seconds.get("eval", 0) <= (kind == "pseudo-labels") * 3 * USUAL["forward"]
    assert per_step(monitor.timing())["forward"] == USUAL["forward"]


def test_batches_that_are_always_fetched_without_gradients_are_data(job):
    batches = iter(job.loader(40))
    fetch = torch.no_grad()(lambda: next(batches))
    with watch(job.model) as monitor:
        with pytest.raises(TypeError, match="needs an iterable"):
            monitor.track(fetch)
        for _ in range(40):
            job.step(monitor, fetch())
    assert monitor.timing().seconds.get("eval", 0) <= 5 < 35 < monitor.timing().seconds["data"]


def test_a_hang_after_an_evaluation_that_was_found_gets_no_longer_limit():
    with watch(model := mlp()) as monitor:
        train(model, monitor, 3)
        with torch.no_grad():
            model.eval()(torch.randn(4, 8))
        assert monitor._session.tracker.phases.position == ("eval", False)


def test_an_interrupt_during_a_collection_is_not_swallowed():
    def interrupt(*_):
        raise TimeoutError

    previous, garbage = signal.signal(signal.SIGVTALRM, interrupt), [[one] for one in range(300_000)]
    others = gc.callbacks[:]  # such as Hypothesis's, which does swallow it
    gc.callbacks.clear()
    try:
        with watch(mlp()), pytest.raises(TimeoutError):  # noqa: PT012
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
            for _ in range(20):
                gc.collect()
    finally:
        signal.signal(signal.SIGVTALRM, previous)
        gc.callbacks.extend(others)
        del garbage


class Text(nn.Module):
    def __init__(self, time_first):
        super().__init__()
        self.embed, self.mix = nn.Embedding(9, 4), nn.RNN(4, 4, batch_first=not time_first)

    def forward(self, input_ids, attention_mask=None):
        return self.mix(self.embed(input_ids))[0].sum()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("position", (6, 30)),
        ("compiled", (6, 30)),
        ("keywords", (6, 12)),
        ("time first", (None, 30)),
        ("the same twice", (3, 15)),
    ],
)
def test_samples_and_tokens_come_from_the_models_input(kind, expected, tmp_path):
    model = Text(kind == "time first")
    optimizer, instrumenter = (
        torch.optim.SGD(model.parameters(), 1e-3),
        AutoInstrumenter({"serve": False, "directory": tmp_path}),
    )
    forward = torch.compile(model, backend=counting_backend()[0]) if kind == "compiled" else model
    try:
        monitor = instrumenter.start(model, [optimizer]).monitor
        for _ in range(4):
            first, mask = torch.randint(9, (3, 5)), (torch.arange(5) < 2).expand(3, 5)
            for tokens in (first, first if kind == "the same twice" else first.clone()):
                (
                    forward(input_ids=tokens, attention_mask=mask) if kind == "keywords" else forward(tokens)
                ).backward()
            optimizer.step()
    finally:
        instrumenter.close()
    steps = gl.open_run(monitor.directory).steps()
    assert tuple(steps[name][-1] if name in steps else None for name in ("samples", "tokens")) == expected
    assert ("60% of the positions in the batches are padding" in monitor.timing().advice) == (
        kind == "keywords"
    )
