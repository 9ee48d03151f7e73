"""Trains small transformers into trouble: how early the monitor warns, and whether protection saves the run.

python -m benchmarks.early [attention] [healthy] [routers] [protection] [untouched] [--first-seed N] [--compile BACKEND]

Seeds below 100 were tuned on. `attention` and `healthy` need trainscope, which `make bench` installs.
With `--compile`, the first three parts compile each model whole, and eager mode takes the place of trainscope.
"""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import gradlens_otel as gl
from gradlens_otel.demo.models import BYTES, CONTEXT, Transformer
from gradlens_otel.demo.training import draw, text

LEAD = 50  # steps
SIZES = {"vocab_size": BYTES, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


class Causal(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), is_causal=True)


def encoder():
    model = Transformer(width=32)
    model.blocks = nn.Sequential(
        *(Causal(32, 4, 64, 0.0, batch_first=True, norm_first=True) for _ in range(2))
    )
    return model


def gpt2():
    off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=BYTES, n_positions=CONTEXT, n_embd=32, n_layer=2, n_head=4, **off
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def mixtral():
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(num_local_experts=8, output_router_logits=True, **SIZES)
    )


MODELS = {
    "hand-written": lambda: Transformer(width=32),
    "TransformerEncoderLayer": encoder,
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "GPT-2": gpt2,
}


class Result(NamedTuple):
    losses: np.ndarray
    incidents: list[gl.Incident]  # above info, and not of the machine
    spikes: list[int]  # trainscope's

    def first(self, kind):
        return next((one.detected_step for one in self.incidents if one.kind == kind), None)


def train(
    build: Callable[[], nn.Module],
    seed: int,
    steps: int,
    rate: Callable[[int], float],
    *,
    loss_of: Callable = lambda step, loss, output: loss,
    batch: Callable = lambda generator: draw(generator, 8),
    until: Callable[[list[float]], object] = lambda losses: False,
    rival: bool = False,
    backend: str | None = None,
    **settings,
) -> Result:
    torch.manual_seed(seed)
    model, generator, losses, spikes = build().train(), torch.Generator().manual_seed(seed), [], []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    torch.compiler.reset()
    forward = torch.compile(model, backend=backend) if backend else model
    with contextlib.ExitStack() as stack:
        if rival:
            import trainscope

            folder = stack.enter_context(tempfile.TemporaryDirectory())
            scope = trainscope.TrainScope(
                model, optimizer, trainscope.TrainScopeConfig(run_dir=folder)
            ).attach()
            stack.callback(scope.detach)
        quiet = {"slowdown": False, "memory_growth": False}
        monitor = stack.enter_context(gl.watch(model, serve=False, store=False, detectors=quiet, **settings))
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"], rows = rate(step), batch(generator)
            output = forward(rows[:, :-1])
            plain = F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), rows[:, 1:].flatten())
            (loss := loss_of(step, plain, output)).backward()
            if rival and scope.step(loss.item()):
                spikes.append(step)
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
            losses.append(plain.item())
            if step % 20 == 0 and until(losses):
                break
    return Result(np.array(losses), [one for one in monitor.incidents() if one.severity != "info"], spikes)


def degraded_at(losses) -> int | None:
    """The step at which the mean of 20 losses is first 25% over its lowest."""
    means = np.convolve(losses, np.full(20, 1 / 20), "valid")
    over = np.flatnonzero(~(means <= 1.25 * np.minimum.accumulate(means)))
    return int(over[0]) + 20 if len(over) else None


def attention(seeds, backend):
    def lead_of(run):
        broken, warned = degraded_at(run.losses), run.first("attention_growth")
        return broken - warned if broken and warned else None

    beside = "In eager mode: degrades at, lead" if backend else "trainscope's alarms until then"
    print(f"| Model | Seed | The loss degrades at | Our lead | {beside} |\n|---|---|---|---|---|")
    leads = []
    for name, build in MODELS.items():
        for seed in seeds[:3]:
            rising = partial(train, build, seed, 2500, lambda step: 3e-4 * step, until=degraded_at)
            run = rising(rival=not backend, backend=backend)
            other = (degraded_at((eager := rising()).losses), lead_of(eager)) if backend else run.spikes
            leads += [lead_of(run)] if (broken := degraded_at(run.losses)) else []
            print(f"| {name} | {seed} | {broken} | {leads[-1] if broken else ''} | {other} |", flush=True)
    early = sum((lead or 0) >= LEAD for lead in leads)
    print(f"{early} of {len(leads)} failures were warned of {LEAD} steps ahead or more.")
    return early >= 0.8 * len(leads) > 0


def balanced(step, loss, output):
    return loss + 0.01 * output.aux_loss


def healthy(seeds, backend):
    def cosine(peak, steps):
        return lambda step: peak * min(step / 50, 0.55 + 0.45 * np.cos(np.pi * step / steps))

    runs = {
        name: train(build, seeds[0], 800, cosine(5e-3, 800), rival=not backend, backend=backend)
        for name, build in MODELS.items()
    }
    runs["Mixtral"] = train(mixtral, seeds[0], 500, cosine(5e-3, 500), loss_of=balanced, backend=backend)
    name = "distilbert/distilgpt2"
    words = transformers.AutoTokenizer.from_pretrained(name)(
        bytes(text()[:40_000].tolist()).decode(errors="ignore")
    )
    windows = torch.tensor(words.input_ids).unfold(0, 17, 1)
    runs["distilgpt2, fine-tuned"] = train(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(name),
        seeds[0],
        60,
        lambda step: 5e-5,
        batch=lambda generator: windows[torch.randint(len(windows), (2,), generator=generator)],
        backend=backend,
        activations_every=5,
    )
    for name, run in runs.items():
        alarms = "" if backend else f"; trainscope's alarms {len(run.spikes)}"
        print(f"{name}: our incidents {[one.message for one in run.incidents]}{alarms}")
    return not any(run.incidents for run in runs.values())


def routers(seeds, backend):
    """From step 150 the balancing loss has the wrong sign. A hook of our own counts the choices of every step."""
    delays = []
    for seed in seeds[:3]:
        crowding = []

        def loss_of(step, loss, output, crowding=crowding):
            counts = (one.topk(2).indices.flatten().bincount(minlength=8) for one in output.router_logits)
            crowding.append(max(float(one.topk(2).values.sum() / one.sum()) for one in counts))
            return loss + (0.01 if step < 150 else -0.01) * output.aux_loss

        run = train(mixtral, seed, 300, lambda step: 3e-3, loss_of=loss_of, backend=backend)
        collapsed = next((step for step in range(150, 296) if min(crowding[step - 1 : step + 4]) > 0.9), None)
        warned = run.first("router_collapse")
        delays += [warned - collapsed if warned and warned >= 150 else np.inf] if collapsed else []
        print(f"Mixtral, seed {seed}: collapsed at step {collapsed}, warned at step {warned}", flush=True)
    return bool(delays) and max(delays) <= 50


def main():
    from benchmarks.protection import protection, untouched  # which import this module's models

    parts = {one.__name__: one for one in (attention, healthy, routers, protection, untouched)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--compile", metavar="BACKEND", help="of torch.compile, such as inductor")
    options = parser.parse_args()
    parts |= {one.__name__: partial(one, backend=options.compile) for one in (attention, healthy, routers)}
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    seeds = range(options.first_seed, options.first_seed + 4)
    return int(False in [parts[name](seeds) for name in options.parts or parts])


if __name__ == "__main__":
    raise SystemExit(main())
