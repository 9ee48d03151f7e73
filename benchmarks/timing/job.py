"""A script that knows nothing of the monitor. It sleeps in each part of its steps, and writes down for how long.

python job.py FRAMEWORK PLAN, where the plan is JSON: `steps`, `usual` milliseconds by part, and from step `at` on a
`fault` (a part, `gc` or `compile`) of `size` milliseconds. The last rank takes `lag` more in forward.
"""

import contextlib
import gc
import json
import os
import sys
import time

import torch
from torch import nn

framework, plan = sys.argv[1], json.loads(sys.argv[2])
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
took, garbage, updates = {}, [], 0


def is_faulty(part):
    return plan.get("fault") == part and updates >= plan["at"]


def spend(part):
    asked = plan["usual"][part] + is_faulty(part) * plan.get("size", 0)
    asked += plan.get("lag", 0) * (part == "forward" and rank == ranks - 1)
    began = time.perf_counter()
    time.sleep(asked / 1000)
    took.setdefault(part, []).append(time.perf_counter() - began)
    if part == "other" and is_faulty("gc"):
        garbage.extend([[one] for one in range(0 if garbage else 5000 * plan["size"])])
        gc.collect()


def slow_backend(graph, _):
    time.sleep(plan["size"] / 1000)
    return graph.forward


class Slow(torch.autograd.Function):
    forward = staticmethod(lambda context, x: spend("forward") or x.clone())
    backward = staticmethod(lambda context, gradient: spend("backward") or gradient)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.squash = nn.Linear(8, 16), nn.Linear(16, 1), lambda x, _: x.tanh()
        if plan.get("fault") == "compile":
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
            self.squash = torch.compile(lambda x, name: x.tanh() * (name != ""), backend=slow_backend)

    def forward(self, x):
        hidden = self.squash(Slow.apply(self.first(x)), str(updates * is_faulty("compile")))
        return {"loss": (self.last(hidden) - x[:, :1]).square().mean()}


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure=None):
        global updates
        loss = closure and closure()
        spend("optimizer")
        for one in self.param_groups[0]["params"]:
            one.data -= 0.01 * one.grad
        updates += 1
        return loss


def collate(rows):
    spend("data")
    return {"x": torch.stack(list(rows))}


def plain(model, rows):
    marked = contextlib.nullcontext
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    if plan.get("traceml"):  # which needs a plain loop's steps to be marked
        import traceml_ai

        traceml_ai.init(mode="auto")
        marked = traceml_ai.trace_step
    optimizer = Optimizer(model.parameters())
    for batch in torch.utils.data.DataLoader(rows, 16, collate_fn=collate):
        with marked(model):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            spend("other")


def trainer(model, rows):
    import transformers

    class Other(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            spend("other")

    options = {
        "per_device_train_batch_size": 16,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True, **options)
    optimizers = (Optimizer(model.parameters()), None)
    transformers.Trainer(
        model, arguments, collate, list(rows), callbacks=[Other()], optimizers=optimizers
    ).train()


def lightning(model, rows):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            spend("other")

        def configure_optimizers(self):
            return Optimizer(self.parameters())

    (module := Module()).model = model
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    loader = torch.utils.data.DataLoader(rows, 16, collate_fn=collate)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(module, loader)


torch.manual_seed(0)
{"trainer": trainer, "lightning": lightning}.get(framework, plain)(
    Model(), torch.randn(16 * plan["steps"], 8)
)
with open(f"took-{rank}.json", "w") as file:
    json.dump({part: sum(seconds[1:]) / len(seconds[1:]) for part, seconds in took.items()}, file)
