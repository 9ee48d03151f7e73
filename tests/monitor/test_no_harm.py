"""Training must not be able to tell that it is watched."""

import copy
import gc
import io
import random
import threading
import warnings
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from gradlens_otel.collectors.gradients import norms
from gradlens_otel.collectors.signals import activations, dead_units, weights
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.loop import phases, stopwatch
from gradlens_otel.torch_access.model import optimizers
from gradlens_otel.worker import sample_builder
from gradlens_otel.worker.series import system
from tests.support.training import loss_of, mlp, python, serve, train, watch
from tests.support.web import scrape


class Noisy(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.recompute = recompute
        self.front = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.3)
        )
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2)
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x):
        x = self.front(x)
        return self.head(
            checkpoint(self.encoder, x, use_reentrant=False) if self.recompute else self.encoder(x)
        )


def outcome(enabled, compile_when=None, recompute=False, backend="inductor", **settings):
    """The bytes of all state after some training, and the number of graphs that it took."""
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    forward = model = Noisy(recompute)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    options = {"fullgraph": True, "backend": backend}
    if compile_when == "before":
        forward = torch.compile(model, **options)
    with serve(model, enabled=enabled, **settings) as monitor:
        if compile_when == "after":
            forward = torch.compile(model, **options)
        elif compile_when == "in_place":
            model.compile(**options)
        elif compile_when == "function":
            forward = torch.compile(lambda x: model(x), **options)
        train(forward, monitor, 24, optimizer)
        if enabled:
            assert set(scrape(monitor.url).by("component", "gradlens_errors_total").values()) == {0}
            assert monitor.get_stats()["global_grad_norm"] > 0
    assert not counters["graph_break"]
    tensors = [*model.state_dict().values(), torch.get_rng_state()]
    state = [tensor.numpy().tobytes() for tensor in tensors], random.random(), np.random.random()
    return state, counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("every", [None, 1])
def test_bit_identical(recompute, every):
    assert outcome(True, recompute=recompute, activations_every=every) == outcome(False, recompute=recompute)


@pytest.mark.parametrize(
    ("when", "backend"),
    [("before", "inductor"), ("after", "inductor"), ("in_place", "aot_eager"), ("function", "inductor")],
)
def test_bit_identical_when_compiled_with_no_warning_and_at_most_one_more_graph(when, backend, caplog):
    state, graphs = outcome(False, when, backend=backend)
    # Without a GPU, a CUDA build of torch says so when it first compiles.
    caplog.records[:] = [one for one in caplog.records if one.name != "torch.utils.cpp_extension"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watched_state, watched_graphs = outcome(True, when, backend=backend, activations_every=2)
    assert watched_state == state
    assert 0 < graphs <= watched_graphs <= graphs + 1
    assert [str(warning.message) for warning in caught] == []
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_copies_and_files_hold_nothing_of_ours():
    model = mlp()
    with watch(model, activations_every=1) as monitor:
        model.monitor = monitor
        for _ in range(2):
            loss = loss_of(model)
            loss.backward()
            before, file = {name: p.grad.norm().item() for name, p in model.named_parameters()}, io.BytesIO()
            torch.save(model, file)
            AveragedModel(model).update_parameters(model)
            twin = copy.deepcopy(model)
            (1000 * loss_of(twin)).backward()
            twin.monitor.log(5.0)
            monitor.log(loss)
            assert monitor.get_stats()["grad_norm"] == pytest.approx(before, rel=1e-5)
            assert b"gradlens" not in file.getvalue()
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)[0].weight, model[0].weight)


@pytest.mark.parametrize(
    ("owner", "name", "component"),
    [
        (norms.Norms, "__call__", "gradients"),
        (activations.Activations, "_observe_output", "activations"),
        (dead_units.FiringWindows, "_observe", "dead_units"),
        (weights.Weights, "_after_backward", "weights"),
        (optimizers.Optimizers, "stepped", "gradients"),
        (phases.Phases, "step", "throughput"),
        (stopwatch.Stopwatch, "mark", "timing"),
        (sample_builder.SampleBuilder, "read", "pipeline"),
        (Detection, "observe_quietly", "detectors"),
        (system, "read_memory", "memory"),
    ],
)
def test_an_error_of_ours_is_counted_and_training_goes_on(owner, name, component, monkeypatch):
    expected = mlp()
    train(expected, watch(expected, enabled=False), 12)
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    model = mlp()
    with serve(model) as monitor:
        train(model, monitor, 12)
        metrics = scrape(monitor.url)
    assert metrics.value("gradlens_errors_total", component=component) > 0
    assert torch.equal(model[0].weight, expected[0].weight)


def test_figures_vanish_when_the_pipeline_fails(monkeypatch):
    model = mlp()
    with serve(model) as monitor:
        train(model, monitor, 2)
        assert monitor.get_stats()["loss"] > 0
        monkeypatch.setattr(sample_builder.SampleBuilder, "read", lambda *_: 1 / 0)
        train(model, monitor, 1)
        metrics = scrape(monitor.url)
    assert monitor.get_stats()["loss"] is None
    assert not metrics.find("gradlens_loss") + metrics.find("gradlens_layer_gradient_norm")


def test_forked_workers_hold_no_socket_and_collect_nothing():
    model = mlp()
    with serve(model) as monitor:
        port = int(monitor.url.rsplit(":", 1)[1])

        def in_worker(_):
            monitor.log(123.0)
            monitor.close()
            ports = [connection.laddr.port for connection in psutil.Process().net_connections("tcp")]
            return port in ports, [
                thread.name for thread in threading.enumerate() if "gradlens" in thread.name
            ]

        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork"
        )
        assert [tuple(answer) for answer in monitor.track(loader)] == [(False, [])] * 2
        train(model, monitor, 1)
        assert scrape(monitor.url).value("gradlens_steps_total") == 1


def test_logging_signals_and_the_global_provider_are_untouched():
    result = python("""
        import logging, signal, sys, warnings
        from opentelemetry import metrics
        from tests.support.training import mlp, serve, train
        from tests.support.web import scrape

        def state():
            root = logging.getLogger()
            handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
            return root.level, list(root.handlers), handlers, metrics.get_meter_provider(), sys.excepthook

        model, before = mlp(), state()
        serve(model).close()
        assert state() == before
        with serve(model, handle_sigterm=False) as monitor:
            train(model, monitor, 3)
            scrape(monitor.url)
            assert state() == before
        assert state() == before
    """)
    assert result.returncode == 0, result.stderr


def test_a_closed_monitor_leaves_no_hook_and_keeps_no_model():
    threads, model = set(threading.enumerate()), mlp()
    with serve(model) as monitor:
        train(model, monitor, 3)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    assert not nn.modules.module._global_forward_hooks
    assert {thread.name for thread in set(threading.enumerate()) - threads} == set()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    assert monitor.get_stats()["step"] == 3


def test_the_loss_and_its_graph_are_not_kept():
    model = mlp()
    with watch(model) as monitor:
        loss = loss_of(model)
        kept = weakref.ref(loss)
        monitor.log(loss, {"again": loss})
        del loss
        assert kept() is None
