"""DeepSpeed, which is imported only on the ranks."""

import math
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.distributed as dist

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
    loss_of,
)
from tests.support.training import watch

HALVES = {
    torch.float16: {
        "fp16": {"enabled": True, "initial_scale_power": 15, "hysteresis": 1, "loss_scale_window": 2}
    },
    torch.bfloat16: {"bf16": {"enabled": True}},
}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def join():
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # only inference needs it compiled
    get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU
    deepspeed.init_distributed("gloo")


def settings(job, stage, zero=(), more=()):
    return {
        "train_micro_batch_size_per_gpu": jobs.ROWS // dist.get_world_size() // job.micros,
        "gradient_accumulation_steps": job.micros,
        "gradient_clipping": job.clip,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 200,
            "allgather_bucket_size": 200,
            **dict(zero),
        },
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **HALVES.get(job.dtype, {}),
        **dict(more),
    }


def weights_of(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    found = [safe_get_full_fp32_param(one) if one.requires_grad else None for one in engine.parameters()]
    return [one.clone() for one in found if one is not None] or jobs.held_by(engine)


def zero(job, watch, stage, first=False, zero=(), more=()):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    model = job.model()
    monitor = watch(model) if first else None
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer, schedule = job.optimizer(
        [{"params": [one for one in trained if one.ndim == n]} for n in (2, 1)]
    )
    config = settings(job, stage, zero, more)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)
    monitor = monitor or watch(engine)
    jobs.check_refuses_to_clip(monitor)
    for step, (x, y) in enumerate(job.batches(dist.get_rank(), dist.get_world_size()), 1):
        total, own, rate = 0.0, None, engine.get_lr()[0]
        scale = engine._get_optimizer_loss_scale() if job.dtype is torch.float16 else None
        for micro, (inputs, targets) in enumerate(job.pieces(x, y), 1):
            total += engine.backward(loss_of(engine(inputs), targets)).item()
            if micro == job.micros and job.dtype is not torch.float32:
                whole = (lambda one: one.grad) if stage == 0 else safe_get_full_grad
                own = jobs.norms_of({name: whole(one) for name, one in model.named_parameters()}, scale or 1)
            engine.step()
        monitor.log(total)
        weights = weights_of(engine) if step == job.steps else []
        yield Turn(total, rate, weights, own, scale, not engine.was_step_applied())


class Scored(torch.nn.Sequential):
    def forward(self, x, labels):
        return {"loss": loss_of(super().forward(x), labels)}


def by_trainer(job, callbacks):
    """Gives the turns, and the truth for the rows that Trainer dealt out to all ranks."""
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    model, config, calls = Scored(OrderedDict(job.model().named_children())), settings(job, 3), []
    model.register_forward_hook(
        lambda _, __, given, output: calls.append((output["loss"].item(), given["x"], given["labels"])),
        with_kwargs=True,
    )
    rows = [{"x": a, "labels": b} for x, y in job.batches() for a, b in zip(x, y, strict=True)]
    sizes = {
        "per_device_train_batch_size": config["train_micro_batch_size_per_gpu"],
        "gradient_accumulation_steps": job.micros,
    }
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = TrainingArguments(
        "out", deepspeed=config, max_grad_norm=job.clip, max_steps=job.steps, **sizes, **quiet
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=rows,
        optimizers=job.optimizer(model.parameters()),
        callbacks=callbacks,
    )
    starts, noting = [], TrainerCallback()
    noting.on_step_begin = lambda *_, **__: starts.append(weights_of(trainer.deepspeed))
    trainer.add_callback(noting)
    trainer.train()
    unset_hf_deepspeed_config()
    turns, batches, weights = [], [], weights_of(trainer.deepspeed)
    for step in range(job.steps):
        micros = calls[step * job.micros :][: job.micros]
        turns.append(Turn(sum(one[0] for one in micros) / job.micros, job.rate(step), weights))
        _, x, y = zip(*(one for rank in jobs.everyones(micros) for one in rank), strict=True)
        batches.append((torch.cat(x), torch.cat(y)))
    return turns, job.truths(batches, starts)


def through_the_trainers_callback():
    from gradlens_otel.integrations.transformers import GradlensCallback

    job, callback = Job(micros=2), GradlensCallback(serve=False, store=False)
    (plain, _), (watched, truths) = by_trainer(job, []), by_trainer(job, [callback])
    assert all(map(torch.equal, plain[-1].weights, watched[-1].weights))
    assert_history(callback.monitor, truths, watched)


def through_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    from gradlens_otel.integrations.accelerate import attach

    job, turns = Job(micros=2), []
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(settings(job, 2)), gradient_accumulation_steps=2
    )
    model = job.model()
    model, optimizer = accelerator.prepare(model, job.optimizer(model.parameters())[0])
    monitor = attach(accelerator, serve=False, store=False)
    for step, (x, y) in enumerate(job.batches(dist.get_rank(), 2)):
        optimizer.param_groups[0]["lr"], total = job.rate(step), 0
        for inputs, targets in job.pieces(x, y):
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_of(model(inputs), targets))
                optimizer.step()
            total += loss.item() / job.micros
        turns.append(Turn(total, job.rate(step), []))
    assert_history(monitor, job.truths(), turns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "destroy_process_group", lambda *_: None)
        accelerator.end_training()
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_history(monitor, truths, turns):
    jobs.summed(monitor)
    history = monitor.get_history()
    assert history["loss"] == pytest.approx([one.loss for one in turns], rel=1e-5)
    assert history["grad_norm"] == [pytest.approx(one.gradients, rel=1e-5) for one in truths]
    assert not monitor.incidents()


def of_another_version():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "deepspeed.runtime.engine.DeepSpeedZeroOptimizer", type("Novel", (DeepSpeedZeroOptimizer,), {})
        )
        check_absent(partial(zero, stage=2), "engine_feature")
    with pytest.MonkeyPatch.context() as patch:
        listed = DeepSpeedZeroOptimizer.get_flat_partition
        as_one = lambda optimizer, *args, **named: [optimizer.flatten(listed(optimizer, *args, **named))]  # noqa: E731
        patch.setattr(DeepSpeedZeroOptimizer, "get_flat_partition", as_one)
        check_absent(partial(zero, stage=2), "engine_version")


def deep_statistics_are_unscaled_and_gather_nothing():
    found = []
    for stage, dtype in ((3, torch.float16), (0, torch.float32)):
        with jobs.watched(partial(zero, stage=stage), Job(steps=6, dtype=dtype), deep="*") as (monitor, _):
            found.append(monitor.get_stats()["statistics"])
    assert found[0]["output_gradient.std"] == pytest.approx(found[1]["output_gradient.std"], rel=0.2)
    assert not [name for name in found[0] if name.startswith("gradient.") and "up" in found[0][name]]


def experts_count_once():
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as grouped

    job = Job()
    model = job.model()
    model.mix = MoE(10, model.mix, num_experts=2, ep_size=2, min_capacity=0, capacity_factor=2, use_rts=False)
    model.again.register_forward_pre_hook(lambda _, inputs: inputs[0][0])
    optimizer, _ = job.optimizer(grouped({"params": list(model.parameters()), "name": "all"}))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings(job, 2))
    with watch(engine) as monitor:
        for x, y in job.batches(dist.get_rank(), 2):
            engine.backward(loss_of(engine(x), y))
            own = jobs.norms_of(
                {name: deepspeed.utils.safe_get_full_grad(one) for name, one in model.named_parameters()}
            )
            engine.step()
            monitor.log(1.0)
        first, second = jobs.everyones(own)
        true = {
            name: math.hypot(norm, second[name]) if "experts" in name else norm
            for name, norm in first.items()
        }
        assert first != second
        jobs.summed(monitor)
        assert monitor.get_stats()["grad_norm"] == pytest.approx(true, rel=1e-5)
        dist.barrier()


def at(stage, **options):
    return partial(zero, stage=stage, **options)


FP16, BF16 = {"dtype": torch.float16, "steps": 7}, {"dtype": torch.bfloat16}
WIDE = {"data_types": {"grad_accum_dtype": "fp32"}}
SCENARIOS = {
    2: {
        name: partial(check, train, "deepspeed", **job)
        for stage in (0, 1, 2, 3)
        for name, train, job in [
            (f"zero{stage}", at(stage), {"frozen": True, "tied": True, "micros": 2}),
            *[
                (f"zero{stage}_fp16_watched_first", at(stage, first=True), FP16),
                (f"zero{stage}_bf16", at(stage), BF16 | {"micros": 2}),
                (f"zero{stage}_bf16_summed_in_fp32", at(stage, more=WIDE), BF16 | {"micros": 2}),
                (f"zero{stage}_offload", at(stage, zero=OFFLOAD), {"micros": 2}),
                (f"zero{stage}_offload_fp16", at(stage, zero=OFFLOAD), FP16),
            ]
            * (stage > 0),
        ]
    }
    | {
        "zero3_offloaded_parameters": partial(
            check, at(3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}), "deepspeed"
        ),
        "zero2_round_robin": partial(
            check, at(2, zero={"round_robin_gradients": True, "contiguous_gradients": False}), "deepspeed"
        ),
        "zero0_fp16": partial(check_absent, at(0), "engine_feature", dtype=torch.float16),
        "zero1_on_a_device": partial(jobs.check_on_a_device, at(1)),
        **{
            f"zero{stage}_straggler": partial(jobs.check_straggler_on_a_device, at(stage))
            for stage in (1, 2, 3)
        },
        "zero3_offload_on_a_device": partial(jobs.check_on_a_device, at(3, zero=OFFLOAD)),
        "zero1_long": partial(check_long, at(1)),
        "zero3_long": partial(check_long, at(3)),
        "zero2_alone": partial(check_alone, at(2)),
        "of_another_version": of_another_version,
        "deep_statistics": deep_statistics_are_unscaled_and_gather_nothing,
        "zero2_drift": partial(check_drift, at(2), lambda engine: engine.module.up.weight),
        "zero3_fp16_by_itself": partial(check, at(3), "deepspeed", True, **FP16, micros=2),
        "experts": experts_count_once,
        "accelerate": through_accelerate,
        "trainer": through_the_trainers_callback,
        "zero3_explodes": partial(explode, at(3), "zero3_explodes"),
    }
}

if __name__ == "__main__":
    jobs.main(SCENARIOS, join)
