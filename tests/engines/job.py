"""One small training, which each engine does on real ranks and one process repeats in float64.

An engine's `train(job, watch)` yields a `Turn` for each step. It calls `watch` where a user would.
"""

import contextlib
import gc
import json
import math
import os
import sys
import time
import traceback
from collections import OrderedDict
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradlens_otel import open_run
from gradlens_otel.checkup.services import check_endpoint
from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.torch_access import waits
from gradlens_otel.torch_access.hooks import patches
from gradlens_otel.worker import shards
from gradlens_otel.worker.consumer import Consumer
from tests.support.device import fake_device
from tests.support.tools import wait_for
from tests.support.training import serve, watch
from tests.support.web import scrape

ROWS = 32  # of a step, over all replicas and micro-batches


class Amplified(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * Head.gain


class Head(nn.Linear):
    gain = 1.0  # of its weight's gradient, and of nothing else

    def forward(self, x):
        return nn.functional.linear(x, Amplified.apply(self.weight), self.bias)


@dataclass(frozen=True)
class Job:
    steps: int = 4
    clip: float = 0.1  # below every step's norm, so that a read after clipping is wrong
    micros: int = 1
    dtype: torch.dtype = torch.float32
    frozen: bool = False
    tied: bool = False
    explodes: int | None = None  # the step from which it does, on the last rank

    def model(self):
        """Its sizes are odd enough for shards to end inside parameters, and for some to be empty."""
        torch.manual_seed(0)
        layers = OrderedDict(
            first=nn.Linear(7, 10), norm=nn.LayerNorm(10), up=nn.Linear(10, 18), act=nn.ReLU()
        )
        layers.update(
            down=nn.Linear(18, 10), mix=nn.Linear(10, 10), again=nn.Linear(10, 10), head=Head(10, 1)
        )
        model = nn.Sequential(layers)
        model.norm.requires_grad_(not self.frozen)
        if self.tied:
            model.again.weight = model.mix.weight
        return model

    def rate(self, step):
        return 0.1 + 0.01 * min(step, 5)

    def batches(self, replica=0, replicas=1):
        """For each step, a replica's inputs and targets."""
        generator = torch.Generator().manual_seed(1)
        for step in range(self.steps):
            loud = (
                self.explodes is not None
                and step >= self.explodes
                and dist.get_rank() == dist.get_world_size() - 1
            )
            Head.gain = 1e5 if loud else 1.0
            x = torch.randn(ROWS, 7, generator=generator)
            yield x.chunk(replicas)[replica].to(self.dtype), (20 + x[:, :1]).chunk(replicas)[replica] / 5
        Head.gain = 1.0

    def pieces(self, x, y):
        return zip(x.chunk(self.micros), y.chunk(self.micros), strict=True)

    def optimizer(self, parameters):
        optimizer = torch.optim.SGD(parameters, lr=1.0, foreach=False)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, self.rate)

    def truths(self, batches=None, starts=None):
        """`starts` are the weights before each step, for a framework that updates them in its own way."""
        model = self.model().double()
        trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        for step, (x, y) in enumerate(batches or self.batches()):
            for one, start in zip(model.parameters(), starts[step] if starts else (), strict=False):
                one.data.copy_(start)
            (loss := loss_of(model(x.double()), y)).backward()
            gradients = norms_of({name: one.grad for name, one in trained.items()})
            whole, weights = (
                math.hypot(*gradients.values()),
                by_layer(norms_of(dict(model.named_parameters()))),
            )
            assert whole > self.clip
            factor = self.rate(step) * (self.clip / whole if self.clip else 1)
            ratios = {layer: factor * norm / weights[layer] for layer, norm in by_layer(gradients).items()}
            yield Truth(loss.item(), gradients, weights, ratios)
            for one in trained.values():
                one.data -= factor * one.grad
            model.zero_grad()


class Truth(NamedTuple):
    loss: float
    gradients: dict
    weights: dict
    ratios: dict


class Turn(NamedTuple):
    loss: float | None  # this rank's
    rate: float
    weights: list  # this rank's
    own: dict | None = None  # in half precision: the norms of the engine's gradients, unscaled
    scale: float | None = None
    skipped: bool = False


def loss_of(output, y):
    return (output.to(torch.promote_types(output.dtype, torch.float32)) - y).square().mean()


def norms_of(tensors, scale=1.0):
    return {name: one.detach().double().norm().item() / scale for name, one in tensors.items()}


def by_layer(norms):
    layers = {}
    for name, norm in norms.items():
        layers[name.rpartition(".")[0]] = math.hypot(layers.get(name.rpartition(".")[0], 0), norm)
    return layers


def held_by(model):
    return [
        getattr(one, "_local_tensor", getattr(one, "ds_tensor", one)).detach().clone()
        for one in model.parameters()
    ]


def collectives():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def everyones(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def unwatched(model):
    return watch(model, enabled=False)


def done(train, job, watching):
    """The turns, and the number of collectives that they took."""
    before = collectives()
    return list(train(job, watching)), collectives() - before


def summed(monitor):
    """A getter waits two seconds for the other ranks, which is too little on a crowded machine."""
    worker = monitor._session.worker
    wait_for(
        lambda: (
            worker._shards.hurry() or worker.inbox.wake() or not (len(worker.inbox) or len(worker._shards))
        )
    )


@contextlib.contextmanager
def watched(train, job, by_itself=False, **settings):
    """Gives the monitor and the turns, once those are known to be as without it. `by_itself` is as under `run`."""
    plain, expected = done(train, job, unwatched)
    monitors, settings = [], {"activations_every": 1} | settings

    def start(model):
        monitors.append(stack.enter_context(serve(model, **settings)))
        return monitors[0]

    with contextlib.ExitStack() as stack:
        if by_itself:
            gc.collect()  # earlier scenarios' models and monitors would be found
            settings |= {"port": 0, "store": False, "linger": 0}
            stack.callback(AutoInstrumenter(settings, lambda loop: monitors.append(loop.monitor)).close)
            turns, count = done(train, job, lambda model: NOBODY)
        else:
            turns, count = done(train, job, start)
        assert count == expected, "collectives"
        assert [one.loss for one in turns] == [one.loss for one in plain]
        assert all(map(torch.equal, turns[-1].weights, plain[-1].weights))
        if all(everyones(settings.get("enabled", True))):
            summed(monitors[0])
        yield monitors[0], turns
        dist.barrier()


class NOBODY:
    log = read_gradients = staticmethod(lambda *_: None)


def check(train, engine, by_itself=False, renamed=lambda name: name, plain_head=True, **changes):
    """Every figure that docs/distributed.md promises."""
    job, close = Job(**changes), lambda value, rel=1e-5: pytest.approx(value, rel=rel, abs=0)
    named = lambda figures: {renamed(name): value for name, value in figures.items()}  # noqa: E731
    with watched(train, job, by_itself) as (monitor, turns):
        history, truths = monitor.get_history(), list(replace(job, dtype=torch.float32).truths())
        metrics, exact = scrape(monitor.url), job.dtype is torch.float32 and turns[0].own is None
        losses = [
            [one for one in step if one is not None]
            for step in zip(*everyones([one.loss for one in turns]), strict=True)
        ]
        assert len(history["step"]) == job.steps
        for step, (turn, truth) in enumerate(zip(turns, truths, strict=True)):
            mean = sum(losses[step]) / len(losses[step])
            assert not exact or mean == close(truth.loss), "the reference is of another training"
            given = [turn.loss] if turn.loss is not None else [mean, *losses[step]]
            assert history["loss"][step] in [close(one) for one in given], history["loss"]
            expected = {} if turn.skipped else named(turn.own or truth.gradients)
            assert history["grad_norm"][step] == close(expected), (step, history["grad_norm"][step], expected)
            assert history["global_grad_norm"][step] == (
                close(math.hypot(*expected.values())) if expected else None
            )
        first = next(one for one in history["global_grad_norm"] if one is not None)
        assert first == close(math.hypot(*truths[0].gradients.values()), 0.2), (
            "it is not in the loss's own units"
        )
        assert not turns[-1].skipped
        assert set(metrics.by("group", "gradlens_learning_rate").values()) == {turns[-1].rate}
        assert metrics.value("gradlens_loss_scale") == turns[-1].scale
        assert metrics.value("gradlens_skipped_steps_total") == sum(one.skipped for one in turns)
        assert turns[-1].scale is None or turns[0].skipped, "no step was skipped"
        assert check_endpoint(monitor.url, None)[0][1:3] == (
            "ok",
            f"{where(monitor, job)}, under the engine {engine}",
        )
        assert not any(metrics.by("component", "gradlens_errors_total").values())
        assert [one.message for one in monitor.incidents() if one.severity != "info"] == []
        timing = monitor.timing()
        parts = [timing.seconds.get(part, 0) for part in ("forward", "backward", "optimizer", "other")]
        assert (min(parts) > 0, sum(parts)) == (True, close(timing.total_seconds)), timing

        def exported(figure):
            ranks = everyones(metrics.by("layer", f"gradlens_layer_{figure}"))
            assert len(layers := [layer for rank in ranks for layer in rank]) == len(set(layers)), (
                "exported twice"
            )
            return {layer: value for rank in ranks for layer, value in rank.items()}

        assert exported("gradient_norm") == close(by_layer(expected))
        assert exported("weight_norm") == close(named(truths[-1].weights), 1e-5 if exact else 0.05)
        assert exported("update_ratio") == close(named(truths[-1].ratios), 1e-2 if exact else 0.5)
        ends = ["head"] * plain_head + ["first"] * (
            engine not in ("dtensor", "fsdp2")
        )  # a DTensor's are not measured
        assert set(map(renamed, ends)) <= exported("activation_rms").keys()


def where(monitor, job):
    return f"run {monitor._session.identity.run}, rank {dist.get_rank()}, is running at step {job.steps}"


def check_refuses_to_clip(monitor):
    if monitor is not NOBODY:
        with pytest.raises(RuntimeError, match="own clipping"):
            monitor.clip_grad_norm_(1.0)


def check_long(train, **changes):
    """Long enough for the detectors, the checks of the set-up and the default sampling to have their say."""
    with watched(train, job := Job(steps=66, **changes), activations_every=None, store=True) as (monitor, _):
        assert [one.message for one in monitor.incidents() if one.severity != "info"] == []
        metrics, truth = scrape(monitor.url), list(job.truths())[64]
        assert not any(metrics.by("component", "gradlens_errors_total").values())
        dead = {
            layer: share
            for rank in everyones(metrics.by("layer", "gradlens_layer_dead_units_ratio"))
            for layer, share in rank.items()
        }
        assert dead["mix"] == dead["head"] == 0
        if dist.get_rank() == 0:
            assert metrics.by("layer", "gradlens_layer_weight_norm") == pytest.approx(truth.weights, rel=1e-4)
    if dist.get_rank() == 0:
        assert list(open_run(monitor.directory).layers().layers) == list(truth.weights)


def check_on_a_device(train, **changes):
    """The accelerator's code path, on a fake one."""
    with pytest.MonkeyPatch.context() as patch:
        device = fake_device(patch)
        device.allocated = 4096
        with watched(train, job := Job(**changes)) as (monitor, _):
            assert monitor.get_stats()["grad_norm"] == pytest.approx(
                list(job.truths())[-1].gradients, rel=1e-5
            )
            memory = wait_for(lambda: scrape(monitor.url).by("device", "gradlens_gpu_memory_allocated_bytes"))
            assert not any(scrape(monitor.url).by("component", "gradlens_errors_total").values())
    assert memory == {"0": 4096}
    found = {*device.waits, *device.faults} - {"tolist"}  # of a mesh's ranks, which are on the host
    assert not found, found


def check_straggler_on_a_device(train, **changes):
    """The last rank's forward passes are slow. By the device's events, the others wait for it, and it does not."""
    lag, last = 0.2, dist.get_rank() == dist.get_world_size() - 1
    with pytest.MonkeyPatch.context() as patch:
        device, usual = fake_device(patch), Amplified.forward
        patch.setattr(
            Amplified, "forward", staticmethod(lambda *given: time.sleep(lag * last) or usual(*given))
        )
        patch.setattr(waits, "_TIMED_PER_SECOND", 1e6)  # four steps are too few for the waits to take turns
        with watched(train, Job(**changes)) as (monitor, _):
            timing, served = monitor.timing(), scrape(monitor.url).value("gradlens_rank_wait_seconds_total")
    *others, own = everyones(timing.seconds["ranks"] / timing.steps)
    assert max(others) - own > lag / 2, (others, own)
    assert (served >= timing.seconds["ranks"], device.faults) == (True, [])


def check_absent(train, reason, collector="gradients", enabled=True, **changes):
    with watched(train, Job(**changes), enabled=enabled) as (monitor, turns):
        if enabled:
            assert monitor.get_stats()["global_grad_norm"] is None
            metrics = scrape(monitor.url)
            assert metrics.by("reason", "gradlens_collector_up", collector=collector) == {reason: 0}
            assert not metrics.find("gradlens_layer_gradient_norm") + metrics.find("gradlens_gradient_norm")
            assert check_endpoint(monitor.url, None)[0].detail.endswith(f"lacks gradient figures ({reason})")
            assert set(metrics.by("group", "gradlens_learning_rate").values()) == {turns[-1].rate}
            assert collector != "ranks" or not metrics.find("gradlens_layer_weight_norm")


def check_alone(train, **changes):
    check_absent(train, "no_answer", "ranks", enabled=dist.get_rank() == 0, **changes)


def compared(monitor, step):
    """The incidents once the replicas' answer for a step is in. It comes with a later step."""
    answers = []
    monitor._session.analysis._consumers.append(listener := Consumer())
    listener.add = lambda samples: answers.extend(one.replication.step for one in samples if one.replication)
    wait_for(lambda: (monitor.log(None), monitor.get_stats(), time.sleep(0.05)) and step in answers)
    return monitor.incidents()


def check_drift(train, nudge, rank=1):
    """`nudge(model)` changes one weight of `up`, or of this rank's piece of it, by one part in a million."""
    monitors = []

    def watching(model):
        monitors.extend([watch(model), model])
        return monitors[0]

    for step, _ in enumerate(train(Job(steps=51), watching), 1):
        if step == 50 and dist.get_rank() == rank:
            nudge(monitors[1]).data.view(-1)[-1] *= 1 + 1e-6
    with monitors[0] as monitor:
        found = everyones([(one.kind, one.layer, one.message) for one in compared(monitor, 51)])
    ((kind, layer, message),) = found[rank]
    assert (kind, layer) == ("replica_drift", "up")
    assert f"rank {rank} " in message.lower()
    assert message.endswith("in up at step 51. They last agreed at step 1.")
    return found


def explode(train, name):
    """The monitor stays open until the end of the launch, so that Prometheus can scrape it."""
    port = int(json.loads(os.environ["PORTS"])[name][dist.get_rank()]) - int(os.environ["LOCAL_RANK"])
    monitors = []
    list(
        train(
            Job(steps=75, explodes=60),
            lambda model: monitors.append(serve(model, port=port, run=name)) or monitors[0],
        )
    )
    _OPEN.append(monitors[0])
    summed(monitors[0])
    assert [(one.kind, one.layer) for one in monitors[0].incidents() if one.severity == "critical"] == [
        ("exploding_gradients", "head")
    ]
    monitors[0].pause()


_OPEN = []


def main(scenarios, join=None):
    """Runs those that the arguments name. The results go to RANK.json, where None is a pass."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    if join is not None:
        join()
    results, shards.PATIENCE = {}, 20.0
    for name in sys.argv[1:]:
        began = time.monotonic()
        try:
            scenarios[dist.get_world_size()][name]()
            results[name] = None
        except Exception:
            results[name] = traceback.format_exc()
        print(f"{name}: {time.monotonic() - began:.1f} s", results[name] or "", flush=True)
        Path(f"{dist.get_rank()}.json").write_text(json.dumps(results))
        dist.barrier()
    Path(f"{dist.get_rank()}.done").touch()
    if _OPEN:
        wait_for(Path("paged").exists, 90)
    for monitor in _OPEN:
        monitor.close()
    gc.collect()
    wrapped = {one.__qualname__ for one in patches._functions} - {"Trainer.train"}  # the callback's, for good
    assert not wrapped, f"still wrapped: {wrapped}"
    dist.barrier()
    dist.destroy_process_group()
