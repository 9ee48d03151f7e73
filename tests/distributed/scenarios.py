"""What each rank runs for test_ranks.py. A scenario raises if it fails, and the results go to RANK.json."""

import contextlib
import json
import math
import time
import traceback
from collections import OrderedDict
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from gradlens_otel.distributed import exchange
from tests.support.sharding import fully_shard
from tests.support.training import assert_norms, float64_norms, serve, watch
from tests.support.web import scrape


class Net(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.head = nn.Linear(8, 1)  # with more ranks than rows, some shards are empty
        self.spare = nn.Linear(3, 3) if spare else None

    def forward(self, x):
        return self.head(self.down(self.up(self.first(x)).tanh()))


def batch(step, micro, replica):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(1000 * step + 100 * micro + replica))


def mesh(*shape):
    return init_device_mesh(
        "cpu", shape or (dist.get_world_size(),), mesh_dim_names=("dp", "tp")[: len(shape) or 1]
    )


def ddp(model, **options):
    return DistributedDataParallel(model, **options), dist.get_rank(), dist.get_world_size()


def fsdp(model, *shape):
    shards = mesh(*shape)
    fully_shard(model.up, mesh=shards)
    return fully_shard(model, mesh=shards), dist.get_rank(), dist.get_world_size()


def tensor_parallel(model, over=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, over or mesh(), plan), 0, 1


def both(model):
    grid = mesh(2, 2)
    tensor_parallel(model, grid["tp"])
    return fully_shard(model, mesh=grid["dp"]), grid["dp"].get_local_rank(), 2


def reference(step, micros, replicas, spare, weights):
    """One process, in float64, on all replicas' batches."""
    model = Net(spare).double()
    model.load_state_dict(weights)
    for micro in range(micros):
        for replica in range(replicas):
            ((model(batch(step, micro, replica).double()) - 1).square().mean() / replicas).backward()
    return float64_norms(model)


def whole_weights(model):
    return {
        name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone()
        for name, p in model.state_dict().items()
    }


def norms(wrap, micros=1, spare=False, watch_first=False, evaluate=False):
    finals = []
    for enabled in (True, False):
        model = Net(spare)
        monitor = watch(model, enabled=enabled) if watch_first else None
        wrapped, replica, replicas = wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        with monitor or watch(wrapped, enabled=enabled) as monitor:
            for step in range(4):
                expected = reference(step, micros, replicas, spare, whole_weights(model))
                for micro in range(micros):
                    last = micro == micros - 1 or not hasattr(wrapped, "no_sync")
                    with contextlib.nullcontext() if last else wrapped.no_sync():
                        loss = (wrapped(batch(step, micro, replica)) - 1).square().mean()
                        loss.backward()
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter.grad.mul_(0.5)  # as clipping does
                optimizer.step()
                optimizer.zero_grad()
                if evaluate:
                    with torch.no_grad():
                        wrapped(batch(0, 0, 0))
                monitor.log(loss)
                if enabled:
                    assert_norms(monitor, expected)
        finals.append(whole_weights(model))
    assert all(torch.equal(finals[0][name], finals[1][name]) for name in finals[0])


def steps(model, monitor, count=2, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(count):
        model(batch(step, 0, dist.get_rank())).square().mean().backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(1.0)


def assert_absent(monitor, collector, reason):
    began = time.monotonic()
    stats = monitor.get_stats()
    assert time.monotonic() - began < 4
    assert (stats["loss"], stats["global_grad_norm"], stats["grad_norm"]) == (1.0, None, {})
    metrics = scrape(monitor.url)
    assert not metrics.find("gradlens_gradient_norm") + metrics.find("gradlens_layer_gradient_norm")
    assert metrics.by("reason", "gradlens_collector_up", collector=collector) == {reason: 0}


def no_wrapper():
    model = Net()
    with serve(model) as monitor:
        steps(model, monitor)
        assert_absent(monitor, "gradients", "unknown_reduction")


def reduced_by_hand():
    model = Net()
    expected = {}

    def reduce():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        monitor.read_gradients()
        expected.update(float64_norms(model))

    with serve(model) as monitor:
        steps(model, monitor, after_backward=reduce)
        assert_norms(monitor, expected)
        assert scrape(monitor.url).value("gradlens_collector_up", collector="gradients") == 1


def one_rank_does_not_watch():
    model = fsdp(Net())[0]
    with serve(model, enabled=dist.get_rank() != 1, run="partly") as monitor:
        steps(model, monitor)
        if monitor.url:
            assert_absent(monitor, "ranks", "no_answer")


def one_ranks_exchange_fails():
    model = fsdp(Net())[0]
    with pytest.MonkeyPatch.context() as patch, serve(model) as monitor:
        if dist.get_rank() == 0:
            patch.setattr(exchange, "connect", lambda: 1 / 0)
        steps(model, monitor)
        assert_absent(monitor, "ranks", "no_answer")


def sums_come_with_no_getter_and_leave_no_keys():
    model, store = fsdp(Net())[0], dist.distributed_c10d._get_default_store()
    with serve(model) as monitor:
        dist.barrier()
        keys = store.num_keys()
        steps(model, monitor, 30)
        time.sleep(2)
        metrics = scrape(monitor.url)
        assert metrics.value("gradlens_step") == 30
        assert math.isfinite(metrics.value("gradlens_gradient_norm"))
        assert store.num_keys() == keys
        assert bool(metrics.find("gradlens_layer_gradient_norm")) == (dist.get_rank() == 0)
        assert dist.get_rank() == 0 or len(metrics.samples) < 165
        dist.barrier()


def the_users_later_group_works_and_the_name_is_shared():
    model = ddp(Net())[0]
    time.sleep(dist.get_rank() % 2)
    with serve(model) as monitor:
        steps(model, monitor)
        names = [None] * dist.get_world_size()
        (info,) = scrape(monitor.url).find("gradlens_run_info")
        dist.all_gather_object(names, info.labels["run"], group=dist.new_group())
    assert len(set(names)) == 1
    assert (info.labels["rank"], info.labels["world_size"]) == (str(dist.get_rank()), str(len(names)))


def two_models_of_one_shape():
    models = [fsdp(Net())[0] for _ in range(2)]
    with watch(models[0]) as first, watch(models[1]) as second:
        for factor, model in zip((1, 10), models, strict=True):
            (factor * model(batch(0, 0, dist.get_rank())).mean()).backward()
        monitors = [first, second]
        for monitor in monitors:
            monitor.log(1.0)
        for monitor, model in zip(monitors, models, strict=True):
            assert_norms(
                monitor, {n: p.grad.full_tensor().double().norm().item() for n, p in model.named_parameters()}
            )


def flat_parameters():
    model, weights = FullyShardedDataParallel(Net(), device_id=torch.device("cpu")), whole_weights(Net())
    with watch(model) as monitor:
        (model(batch(0, 0, dist.get_rank())) - 1).square().mean().backward()
        monitor.log(1.0)
        assert_norms(monitor, reference(0, 1, 2, False, weights))


def pipeline():
    whole, rank = Net(), dist.get_rank()
    parts = {"first": whole.first, "up": whole.up, "tanh": nn.Tanh(), "down": whole.down, "head": whole.head}
    model = nn.Sequential(OrderedDict(list(parts.items())[3 * rank : 3 * rank + 3]))
    schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
    with watch(model) as monitor:
        schedule.step(*[batch(0, 0, 0)] * (rank == 0), **{"target": torch.ones(8, 1)} if rank else {})
        monitor.log(3.0 if rank else None)
        mean = getattr(schedule, "scale_grads", False)  # an older torch adds the micro-batches up
        expected = reference(0, 1, 1, False, whole_weights(Net()))
        assert_norms(monitor, {name: norm * (1 if mean else 2) for name, norm in expected.items()})
        assert monitor.get_stats()["loss"] == 3.0


def clipping(wrap, off=None):
    """Long enough for the read to be shared. The monitor of rank `off` is disabled."""
    model = Net()
    wrapped, replica, replicas = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(wrapped, enabled=dist.get_rank() != off) as monitor:
        for step in range(12):
            before = whole_weights(model)
            expected = reference(step, 1, replicas, False, before)
            (wrapped(batch(step, 0, replica)) - 1).square().mean().backward()
            monitor.clip_grad_norm_(0.1)
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(1.0)
            after = whole_weights(model)
            moved = math.hypot(*((after[name] - before[name]).norm() for name in before))
            assert moved == pytest.approx(0.1 * 0.1, rel=1e-4)
        if off is None:
            assert_norms(monitor, expected)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, {name: weight.tolist() for name, weight in after.items()})
    assert everyones[0] == everyones[1]


NORMS = {
    "ddp": partial(norms, ddp),
    "ddp_watched_before_wrapping": partial(norms, ddp, watch_first=True),
    "ddp_no_sync": partial(norms, ddp, micros=3),
    "ddp_bucket_view": partial(norms, partial(ddp, gradient_as_bucket_view=True)),
    "ddp_unused": partial(norms, partial(ddp, find_unused_parameters=True), spare=True),
    "fsdp2": partial(norms, fsdp, micros=2),
    "fsdp2_with_evaluation": partial(norms, fsdp, evaluate=True),
    "fsdp2_watched_before_sharding": partial(norms, fsdp, watch_first=True),
    "tensor_parallel": partial(norms, tensor_parallel),
}
COMMON = (one_rank_does_not_watch, sums_come_with_no_getter_and_leave_no_keys)
PAIR = (
    no_wrapper,
    reduced_by_hand,
    one_ranks_exchange_fails,
    the_users_later_group_works_and_the_name_is_shared,
    two_models_of_one_shape,
    flat_parameters,
    pipeline,
)
SCENARIOS = {
    2: NORMS
    | {f"clipping_{w.__name__}_{off}": partial(clipping, w, off) for w in (ddp, fsdp) for off in (None, 1)}
    | {scenario.__name__: scenario for scenario in (*PAIR, *COMMON)},
    4: NORMS
    | {
        "hsdp": partial(norms, lambda model: fsdp(model, 2, 2)),
        "fsdp2_and_tensor_parallel": partial(norms, both),
    }
    | {scenario.__name__: scenario for scenario in COMMON},
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=40))
    results = {}
    try:
        for name, scenario in SCENARIOS[dist.get_world_size()].items():
            try:
                results[name] = scenario()
            except Exception:
                results[name] = traceback.format_exc()
            dist.barrier()
    finally:
        Path(f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
