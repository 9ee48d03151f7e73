"""The engines that come with torch: FSDP1, pipelines, DTensor and DDP."""

import contextlib
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from gradlens_otel.loop.engines import dtensor, fsdp1
from tests.engines import job as jobs
from tests.engines.job import (
    Job,
    Turn,
    check,
    check_absent,
    check_alone,
    check_drift,
    check_long,
    explode,
    held_by,
    loss_of,
)
from tests.support.sharding import fully_shard, init_device_mesh
from tests.support.web import scrape

CPU = torch.device("cpu")


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def end_step(model, optimizer, schedule, loss, monitor, **more):
    rate = optimizer.param_groups[0]["lr"]
    optimizer.zero_grad()
    schedule.step()
    monitor.log(loss)
    return Turn(loss, rate, held_by(model), **more)


def flat(job, watch, strategy="FULL_SHARD", first=False, nested=False, scaled=False, **options):
    inner = job.model()
    monitor = watch(inner) if first else None
    if "HYBRID" in strategy:
        options["process_group"] = mesh(2, 2).get_group("inner"), mesh(2, 2).get_group("outer")
    if nested:
        options["auto_wrap_policy"] = ModuleWrapPolicy([nn.LayerNorm, jobs.Head])
    if job.dtype is not torch.float32:
        options["mixed_precision"] = MixedPrecision(job.dtype)
    model = FullyShardedDataParallel(
        inner, sharding_strategy=ShardingStrategy[strategy], device_id=CPU, **options
    )
    optimizer, schedule = job.optimizer(model.parameters())
    scaler = ShardedGradScaler("cpu", init_scale=2.0**15, backoff_factor=1 / 16, enabled=scaled)
    monitor = monitor or watch(model)
    for x, y in job.batches(dist.get_rank(), dist.get_world_size()):
        total, own = 0.0, None
        for micro, (inputs, targets) in enumerate(job.pieces(x, y), 1):
            with model.no_sync() if micro < job.micros else contextlib.nullcontext():
                loss = loss_of(model(inputs), targets) / job.micros
                scaler.scale(loss).backward()
            total += loss.item()
        scale = scaler.get_scale()
        if job.dtype is not torch.float32:
            with model.summon_full_params(model, with_grads=True, writeback=False):
                own = jobs.norms_of({name: one.grad for name, one in model.named_parameters()}, scale)
        scaler.unscale_(optimizer)
        model.clip_grad_norm_(job.clip)
        scaler.step(optimizer)
        scaler.update()
        scaling = {"scale": scale, "skipped": scaler.get_scale() < scale} if scaled else {}
        yield end_step(model, optimizer, schedule, total, monitor, own=own, **scaling)


def clip_over(parameters, clip, group):
    squares = [
        getattr(one.grad, "full_tensor", one.grad.detach)().square().sum()
        for one in parameters
        if one.grad is not None
    ]
    dist.all_reduce(square := sum(squares), group=group)
    for one in parameters:
        if one.grad is not None:
            getattr(one.grad, "_local_tensor", one.grad).mul_(min(1.0, clip / square.sqrt().item()))


def staged(job, watch, kind="Schedule1F1B", cuts=(4,), inside=None, first=False, numbered=False):
    """With four ranks, two hold each stage, and `inside` says how they share it."""
    whole, grid = job.model(), mesh(2, dist.get_world_size() // 2)
    group, inner, place = grid.get_group("outer"), grid["inner"], grid.get_local_rank("outer")
    parts = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    own = [place, 3 - place] if "ZBV" in kind else list(range(place, len(parts), 2))
    if numbered:
        parts = [nn.Sequential(*part) for part in parts]
    if inside == "fsdp":
        fully_shard(parts[place], mesh=inner)
    elif inside == "ddp":
        parts[place] = DistributedDataParallel(parts[place], process_group=inner.get_group())
    model = parts[place]
    if len(own) > 1:
        model = nn.ModuleDict({name: layer for i in own for name, layer in parts[i].named_children()})
    monitor = watch(model) if first else None
    stages = [pipelining.PipelineStage(parts[i], i, len(parts), CPU, group=group) for i in own]
    plan = getattr(pipelining, kind)(stages if len(own) > 1 else stages[0], 4, loss_fn=loss_of)
    optimizer, schedule = job.optimizer(model.parameters())
    monitor = monitor or watch(model)
    for x, y in job.batches(inner.get_local_rank(), inner.size()):
        losses = []
        plan.step(*[x] * (0 in own), **{"target": y, "losses": losses} if len(parts) - 1 in own else {})
        clip_over(list(model.parameters()), job.clip, group)
        optimizer.step()
        yield end_step(model, optimizer, schedule, sum(losses).item() / 4 if losses else None, monitor)


def stage_and_number(name):
    layer, dot, rest = name.partition(".")
    index = list(dict(Job().model().named_children())).index(layer)
    return f"stage{index // 4}.{index % 4}{dot}{rest}"


def plainly(job, watch, wrap, first=False, scaled=False):
    inner = job.model()
    monitor = watch(inner) if first else None
    model, replica, replicas = wrap(inner)
    optimizer, schedule = job.optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-110, enabled=scaled)
    monitor = monitor or watch(model)
    for x, y in job.batches(replica, replicas):
        total, own, scale = 0.0, None, scaler.get_scale()
        for inputs, targets in job.pieces(x, y):
            scaler.scale(loss := loss_of(model(inputs), targets) / job.micros).backward()
            total += loss.item()
        if scaled:
            whole = {
                name: getattr(one.grad, "full_tensor", one.grad.detach)()
                for name, one in inner.named_parameters()
            }
            own = jobs.norms_of(whole, scale)
        scaler.unscale_(optimizer)
        clip_over(list(model.parameters()), job.clip, mesh(dist.get_world_size(), 1).get_group("inner"))
        scaler.step(optimizer)
        scaler.update()
        scaling = {"scale": scale, "skipped": scaler.get_scale() < scale} if scaled else {}
        yield end_step(model, optimizer, schedule, total, monitor, own=own, **scaling)


def sequence_parallel(model):
    """The norm layer sees some rows on each rank, so its gradient is a partial sum."""
    over = mesh(2, 2)["inner"] if dist.get_world_size() == 4 else mesh(2)
    plan = {
        "first": ColwiseParallel(output_layouts=Shard(0)),
        "norm": SequenceParallel(sequence_dim=0),
        "up": ColwiseParallel(input_layouts=Shard(0)),
        "down": RowwiseParallel(output_layouts=Replicate()),
    }
    model = parallelize_module(model, over, plan)
    if dist.get_world_size() == 2:
        return model, 0, 1
    return fully_shard(model, mesh=mesh(2, 2)["outer"]), mesh(2, 2).get_local_rank("outer"), 2


def by_columns(model):
    """GradScaler takes no mix of plain tensors and DTensors."""
    plan = dict.fromkeys(("first", "up", "down", "mix", "again"), ColwiseParallel(output_layouts=Replicate()))
    for whole in (model.norm, model.head):
        distribute_module(
            whole,
            mesh(2),
            input_fn=lambda _, inputs, over: DTensor.from_local(inputs[0], over),
            output_fn=lambda _, output, over: output.to_local(),
        )
    return parallelize_module(model, mesh(2), plan), 0, 1


def sharded(model, *shape):
    fully_shard(model.up, mesh=mesh(*shape))
    return fully_shard(model, mesh=mesh(*shape)), dist.get_rank(), dist.get_world_size()


def replicated(model):
    model.register_buffer("own", torch.rand(3) + dist.get_rank())
    return DistributedDataParallel(model, broadcast_buffers=False), dist.get_rank(), dist.get_world_size()


TENSOR, DDP = partial(plainly, wrap=sequence_parallel), partial(plainly, wrap=replicated)
FSDP2, HSDP = (
    partial(plainly, wrap=lambda model, shape=shape: sharded(model, *shape)) for shape in [(2,), (2, 2)]
)


def partial_sums_above_the_cap():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dtensor, "MOST_SUMMED", 15)  # room for the norm layer's weight, and not for its bias
        with jobs.watched(TENSOR, job := Job()) as (monitor, _):
            stats, true = monitor.get_stats(), list(job.truths())[-1].gradients
            assert stats["grad_norm"] == pytest.approx(
                {name: norm for name, norm in true.items() if "norm" not in name}, rel=1e-5
            )
            assert stats["global_grad_norm"] is None
            metrics = scrape(monitor.url)
            assert metrics.by("reason", "gradlens_collector_up", collector="ranks") == {"partial_gradient": 0}
            assert metrics.value("gradlens_gradient_norm") is None


def fsdp1_of_another_torch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fsdp1, "_is_sharded", lambda unit: unit.state._handle.a_name_that_has_gone)
        check_absent(flat, "engine_version")


def deep_statistics_leave_out_shards():
    with jobs.watched(partial(flat, use_orig_params=True), Job(), deep="*") as (monitor, _):
        kinds = {name.partition(".")[0] for name in monitor.get_stats()["statistics"]}
        assert kinds == {"input", "output", "output_gradient"}


def one_of_four_drifts():
    found = check_drift(DDP, lambda model: model.module.up.weight, rank=2)
    assert found == [found[2]] * 4
    assert found[0][0][2].startswith("Rank 2 holds other weights than its 3 fellow replicas")


def a_shard_drifts(train, nudge):
    found = check_drift(train, nudge, rank=2)
    assert [len(one) for one in found] == [1, 0, 1, 0]  # ranks 0 and 2 hold that shard


def a_stage_drifts(train, nudge):
    found = check_drift(train, nudge, rank=1)
    assert [len(one) for one in found] == [1, 1, 0, 0]  # ranks 0 and 1 hold the first stage


ORIGINAL = {"use_orig_params": True}
SCENARIOS = {
    2: {
        f"fsdp1_{strategy.lower()}{'_original' * original}": partial(
            check, partial(flat, strategy=strategy, use_orig_params=original), "fsdp1"
        )
        for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
        for original in (False, True)
    }
    | {
        "fsdp1_nested_tied_accumulating": partial(
            check, partial(flat, nested=True), "fsdp1", tied=True, micros=2
        ),
        "fsdp1_partly_frozen": partial(
            check, partial(flat, **ORIGINAL), "fsdp1", frozen=True, tied=True, micros=2
        ),
        "fsdp1_watched_first": partial(check, partial(flat, first=True, nested=True), "fsdp1"),
        "fsdp1_original_watched_first": partial(check, partial(flat, first=True, **ORIGINAL), "fsdp1"),
        "fsdp1_bf16": partial(check, partial(flat, **ORIGINAL), "fsdp1", dtype=torch.bfloat16),
        "fsdp1_fp16": partial(check, partial(flat, scaled=True, **ORIGINAL), "fsdp1", dtype=torch.float16),
        "fsdp1_fp16_by_itself": partial(
            check, partial(flat, scaled=True, **ORIGINAL), "fsdp1", True, dtype=torch.float16
        ),
        "pipeline_by_itself": partial(check, staged, "pipelining", True),
        "pipeline_zero_bubble_by_itself": partial(
            check, partial(staged, kind="ScheduleZBVZeroBubble", cuts=(2, 4, 6)), "pipelining", True
        ),
        "fsdp1_on_a_device": partial(jobs.check_on_a_device, flat),
        "fsdp1_straggler": partial(jobs.check_straggler_on_a_device, flat),
        "fsdp2_straggler": partial(jobs.check_straggler_on_a_device, FSDP2),
        "ddp_straggler": partial(jobs.check_straggler_on_a_device, DDP),
        "pipeline_on_a_device": partial(jobs.check_on_a_device, staged),
        "partial_sums_on_a_device": partial(jobs.check_on_a_device, TENSOR),
        "fsdp1_long": partial(check_long, flat),
        "fsdp1_alone": partial(check_alone, flat),
        "fsdp1_of_another_torch": fsdp1_of_another_torch,
        "fsdp1_deep_statistics": deep_statistics_leave_out_shards,
        "fsdp1_drift": partial(
            check_drift, partial(flat, strategy="NO_SHARD", **ORIGINAL), lambda model: model.up.weight
        ),
        "fsdp1_explodes": partial(explode, flat, "fsdp1_explodes"),
        "pipeline_gpipe": partial(check, partial(staged, kind="ScheduleGPipe"), "pipelining"),
        "pipeline_1f1b_watched_first": partial(check, partial(staged, first=True), "pipelining", frozen=True),
        "pipeline_interleaved": partial(
            check, partial(staged, kind="ScheduleInterleaved1F1B", cuts=(2, 4, 6)), "pipelining"
        ),
        "pipeline_zero_bubble": partial(
            check, partial(staged, kind="ScheduleZBVZeroBubble", cuts=(2, 4, 6), first=True), "pipelining"
        ),
        "pipeline_with_the_same_names": partial(
            check, partial(staged, numbered=True), "pipelining", renamed=stage_and_number
        ),
        "pipeline_long": partial(check_long, staged),
        "pipeline_alone": partial(check_alone, staged),
        "pipeline_explodes": partial(explode, staged, "pipeline_explodes"),
        "partial_sums": partial(check, TENSOR, "dtensor", micros=2),
        "partial_sums_watched_first": partial(check, partial(TENSOR, first=True), "dtensor"),
        "partial_sums_above_the_cap": partial_sums_above_the_cap,
        "partial_sums_long": partial(check_long, TENSOR),
        "dtensor_explodes": partial(explode, TENSOR, "dtensor_explodes"),
        "fsdp2": partial(check, FSDP2, "fsdp2", frozen=True),
        "fsdp2_scaled": partial(check, partial(FSDP2, scaled=True), "fsdp2"),
        "dtensor_scaled": partial(
            check, partial(plainly, wrap=by_columns, scaled=True), "dtensor", plain_head=False
        ),
        "ddp": partial(check, DDP, "ddp"),
        "ddp_scaled": partial(check, partial(DDP, scaled=True), "ddp"),
        "ddp_drift": partial(check_drift, DDP, lambda model: model.module.up.weight),
    },
    4: {
        "fsdp1_hybrid": partial(check, partial(flat, strategy="HYBRID_SHARD"), "fsdp1"),
        "fsdp1_hybrid_zero2": partial(
            check, partial(flat, strategy="_HYBRID_SHARD_ZERO2", **ORIGINAL), "fsdp1"
        ),
        "pipeline_of_fsdp2": partial(check, partial(staged, inside="fsdp"), "pipelining"),
        "pipeline_of_ddp": partial(check, partial(staged, inside="ddp"), "pipelining"),
        "pipeline_of_ddp_drift": partial(
            a_stage_drifts, partial(staged, inside="ddp"), lambda model: model.module.up.weight
        ),
        "pipeline_of_unknown_replicas": partial(check_absent, staged, "unknown_reduction"),
        "two_dimensions": partial(check, TENSOR, "fsdp2"),
        "hsdp": partial(check, HSDP, "fsdp2"),
        "ddp_drift": one_of_four_drifts,
        "hsdp_drift": partial(a_shard_drifts, HSDP, lambda model: model.up.weight._local_tensor),
        "fsdp1_hybrid_drift": partial(
            a_shard_drifts, partial(flat, strategy="HYBRID_SHARD", **ORIGINAL), lambda model: model.up.weight
        ),
    },
}

if __name__ == "__main__":
    jobs.main(SCENARIOS)
