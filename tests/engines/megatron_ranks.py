"""megatron-core on four ranks. It is imported only there."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradlens_otel.torch_access.model.layout import Layout
from tests.engines import job as jobs
from tests.engines.job import (
    Turn,
    check,
    check_absent,
    check_alone,
    check_drift,
    check_long,
    explode,
    loss_of,
)


def join():
    """It asks for a GPU by name in a few places. None of this changes its arithmetic."""

    def on_cpu(make):
        return lambda *args, **named: make(
            *args, **named | ({"device": "cpu"} if named.get("device") == "cuda" else {})
        )

    import megatron.core.optimizer  # noqa: F401

    kind = torch.Tensor.type
    torch.cuda.current_device = lambda: "cpu"
    torch.zeros, torch.tensor = on_cpu(torch.zeros), on_cpu(torch.tensor)
    torch.Tensor.type = lambda one, *args, **named: (
        kind(one, *args, **named) if args or named else kind(one).replace(".", ".cuda.")
    )


def arrange(sizes, arranged=[]):  # noqa: B006
    from megatron.core import parallel_state

    if arranged != [sizes]:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes)
        arranged[:] = [sizes]
    return parallel_state


def split(job, state, sizes):
    """The job's model, with this rank's part of `up` and `down`."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig

    model, whole = job.model(), job.model()
    sizes = {name: size for name, size in sizes.items() if "expert" not in name}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=10,
        num_attention_heads=2,
        use_cpu_initialization=True,
        pipeline_dtype=job.dtype,
        **sizes,
    )
    same = {"config": config, "init_method": nn.init.zeros_, "bias": True, "skip_bias_add": False}
    model.up = ColumnParallelLinear(10, 18, **same)
    model.down = RowParallelLinear(18, 10, input_is_parallel=True, **same)
    for own, full in zip(model.parameters(), whole.parameters(), strict=True):
        piece = (
            full
            if own.shape == full.shape
            else full.chunk(2, own.partition_dim)[state.get_tensor_model_parallel_rank()]
        )
        own.data.copy_(piece)
    for layer in (model.act, model.mix):
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0][0])
    if state.get_pipeline_model_parallel_world_size() > 1:
        model = model[4:] if state.is_pipeline_last_stage() else model[:4]
    model.config = config
    return model.to(job.dtype)


def through(model, x, y, scale, state):
    """One forward and backward. Its own schedules put tensors on a GPU, so the stages talk by hand."""
    if state.get_pipeline_model_parallel_world_size() == 1:
        scale(loss := loss_of(model(x), y)).backward()
        return loss.item()
    other, passed = state.get_pipeline_model_parallel_next_rank(), torch.empty(len(x), 9, dtype=x.dtype)
    if state.is_pipeline_first_stage():
        dist.send((output := model(x)).detach(), other)
        dist.recv(passed, other)
        return output.backward(passed)
    dist.recv(passed, other)
    scale(loss := loss_of(model(passed.requires_grad_()), y)).backward()
    dist.send(passed.grad, other)
    return loss.item()


def by_its_schedule(model, job, x, y):
    """It frees each output once that is passed on, the loss too, and calls backward in a way of its own."""
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(pieces, model):
        inputs, targets = next(pieces)
        output = model(inputs[:, None] if received[0] is None else received[0]).clone()
        return output, lambda output: (loss := loss_of(output[:, 0], targets), loss.item())

    received, config = [], model.config
    model.module.set_input_tensor = lambda tensors: received.__setitem__(slice(None), tensors)
    model.module.model_type = ModelType.encoder_or_decoder
    config.deallocate_pipeline_outputs, config.batch_p2p_comm, config.hidden_size = True, False, 9
    sizes = {"num_microbatches": job.micros, "seq_length": len(x) // job.micros, "micro_batch_size": 1}
    return get_forward_backward_func()(
        forward_step_func=forward, data_iterator=job.pieces(x, y), model=model, **sizes
    ) or [None]


def whole_norms(model, state, scale):
    """Of gradients that every replica has whole."""
    norms = {}
    for name, one in model.named_parameters():
        square = one.main_grad.double().square().sum()
        if getattr(one, "tensor_model_parallel", False):
            dist.all_reduce(square, group=state.get_tensor_model_parallel_group())
        norms[name] = square.sqrt().item() / scale
    return norms


def wrapped(job, watch, sizes, distributed=False, first=False, experts=False, scheduled=False):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    inner = split(job, state := arrange(sizes), sizes)
    for one in inner.again.parameters() if experts else ():
        one.allreduce = False
    monitor = watch(inner) if first else None
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed)
    model = DistributedDataParallel(inner.config, reduction, inner)
    half = {
        "fp16": job.dtype is torch.float16,
        "bf16": job.dtype is torch.bfloat16,
        "params_dtype": job.dtype,
    }
    scaling = {"initial_loss_scale": 2.0**15, "hysteresis": 1, "loss_scale_window": 2}
    rule = {"optimizer": "sgd", "sgd_momentum": 0}
    if distributed:  # which takes only Adam. With these settings it is plain descent, at a rate of lr / eps.
        rule = {"optimizer": "adam", "adam_beta1": 0.0, "adam_beta2": 0.0, "adam_eps": 2.0**30}
    config = OptimizerConfig(
        lr=1.0,
        weight_decay=0,
        clip_grad=job.clip,
        use_distributed_optimizer=distributed,
        **rule,
        **half,
        **scaling,
    )
    optimizer = get_megatron_optimizer(config, [model])
    monitor = monitor or watch(model)
    jobs.check_refuses_to_clip(monitor)
    replica, replicas = state.get_data_parallel_rank(), state.get_data_parallel_world_size()
    for step, (x, y) in enumerate(job.batches(replica, replicas)):
        for group in optimizer.param_groups:
            group["lr"] = rate = job.rate(step) * rule.get("adam_eps", 1)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        scale = optimizer.get_loss_scale().item()
        losses = (
            by_its_schedule(model, job, x, y)
            if scheduled
            else [
                through(model, *piece, lambda loss: optimizer.scale_loss(loss / job.micros), state)
                for piece in job.pieces(x, y)
            ]
        )
        model.finish_grad_sync()
        own = whole_norms(inner, state, scale) if job.dtype is not torch.float32 or experts else None
        for name in ("again.weight", "again.bias") * experts:
            square = torch.tensor(own[name], dtype=torch.float64) ** 2
            dist.all_reduce(square, group=state.get_expert_model_parallel_group())
            own[name] = square.sqrt().item()
        applied, *_ = optimizer.step()
        monitor.log(loss := None if None in losses else sum(losses) / job.micros)
        yield Turn(loss, rate, jobs.held_by(model), own, scale if half["fp16"] else None, not applied)


def bare(job, watch, sizes, by_hand=False):
    model = split(job, state := arrange(sizes), sizes)
    (optimizer, schedule), monitor = job.optimizer(model.parameters()), watch(model)
    replicas = state.get_data_parallel_world_size()
    for x, y in job.batches(state.get_data_parallel_rank(), replicas):
        loss = through(model, x, y, lambda loss: loss, state)
        if by_hand:
            for one in model.parameters():
                dist.all_reduce(one.grad.div_(replicas), group=state.get_data_parallel_group())
            monitor.read_gradients()
        rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        monitor.log(loss)
        yield Turn(loss, rate, jobs.held_by(model))


def experts_count_once_and_do_not_drift():
    sizes = {"expert_model_parallel_size": 2}
    with jobs.watched(partial(wrapped, sizes=sizes, experts=True), jobs.Job(steps=51)) as (monitor, turns):
        assert monitor.get_stats()["grad_norm"] == pytest.approx(turns[-1].own, rel=1e-5)
        assert not jobs.compared(monitor, 51)
        assert len(set(jobs.everyones(turns[-1].weights[-4].sum().item()))) == 2, "the experts must differ"


def blocks_keep_their_numbers_in_the_whole_model():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

    state = arrange(STAGED)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=8,
        num_attention_heads=2,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        **STAGED,
    )
    layers = Layout(
        {"decoder": TransformerBlock(config, get_gpt_layer_local_spec(), post_layer_norm=False)}
    ).names.layers
    expected = {"2", "3"} if state.is_pipeline_last_stage() else {"0", "1"}
    assert {layer.split(".")[2] for layer in layers} == expected


SPLIT = {"tensor_model_parallel_size": 2}
STAGED = SPLIT | {"pipeline_model_parallel_size": 2}
TENSOR, PIPELINE = partial(wrapped, sizes=SPLIT), partial(wrapped, sizes=STAGED)
SCENARIOS = {
    4: {
        "tensor_and_data": partial(check, TENSOR, "megatron", micros=2, frozen=True),
        "watched_first": partial(check, partial(TENSOR, first=True), "megatron"),
        "bf16": partial(check, TENSOR, "megatron", dtype=torch.bfloat16),
        "fp16": partial(check, TENSOR, "megatron", dtype=torch.float16, steps=7),
        "fp16_by_itself": partial(check, TENSOR, "megatron", True, dtype=torch.float16, steps=7),
        "distributed_optimizer": partial(check, partial(TENSOR, distributed=True), "megatron", frozen=True),
        "bare_and_reduced_by_hand": partial(
            check, partial(bare, sizes=SPLIT, by_hand=True), "megatron", clip=0
        ),
        "bare_and_unreduced": partial(check_absent, partial(bare, sizes=SPLIT), "unknown_reduction"),
        "long": partial(check_long, partial(TENSOR, distributed=True)),
        "on_a_device": partial(jobs.check_on_a_device, partial(TENSOR, distributed=True)),
        "straggler": partial(jobs.check_straggler_on_a_device, partial(TENSOR, distributed=True)),
        "alone": partial(check_alone, TENSOR),
        "drift": partial(check_drift, TENSOR, lambda model: model.module.up.weight),
        "tensor_and_pipeline": partial(check, PIPELINE, "megatron", micros=2),
        "its_schedule_by_itself": partial(
            check, partial(PIPELINE, scheduled=True), "megatron", True, micros=2
        ),
        "bare_pipeline": partial(check, partial(bare, sizes=STAGED), "megatron", clip=0),
        "numbers_of_blocks": blocks_keep_their_numbers_in_the_whole_model,
        "megatron_explodes": partial(explode, PIPELINE, "megatron_explodes"),
        "experts": experts_count_once_and_do_not_drift,
    }
}

if __name__ == "__main__":
    jobs.main(SCENARIOS, join)
