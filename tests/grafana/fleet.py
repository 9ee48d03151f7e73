"""Real runs in every state, for Prometheus to scrape."""

import contextlib
import time
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import gradlens_otel as gl

HEALTHY, EXPLODED, DEAD, LOOPING, FINISHED, RUINED = (
    'sweep "b" \\3',
    "llama-ft",
    "asr",
    "ranker",
    "probe",
    "nan-at-end",
)


class Job:
    def __init__(self, name, team, port, folder, first=1):
        torch.manual_seed(0)
        blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU()) for _ in range(4))
        )
        self.model = nn.Sequential(OrderedDict(blocks=blocks, head=nn.Linear(32, 4)))
        self.optimizer, self.step = torch.optim.AdamW(self.model.parameters(), 3e-4), first - 1
        self.path, self.bad_step = Path(f"{port}.pt"), None
        settings = {"run": name, "labels": {"team": team}, "port": port, "total_steps": 20_000, "linger": 5}
        self.monitor = gl.watch(
            self.model, directory=folder / "runs", detectors={"slowdown": False}, **settings
        )

    def train(self):
        x = torch.randn(128, 32)
        if self.step + 1 == self.bad_step:
            x[3, 9] = torch.nan
        loss = nn.functional.cross_entropy(self.model(x), x[:, :4].argmax(1))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1
        self.monitor.log(loss, samples=128, tokens=4096, step=self.step)
        if self.step % 50 == 0:
            self.monitor.log_metrics({"eval_loss": loss.detach() + 0.05})
        if self.step % 150 == 0:
            torch.save(self.model.state_dict(), path := self.path.with_suffix(f".{self.step}.pt"))
            self.monitor.checkpoint(path)

    def fail(self):
        with contextlib.suppress(RuntimeError), self.monitor:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def train(jobs, steps):
    for _ in range(steps):
        for job in jobs:
            job.train()
        time.sleep(0.04)


@contextlib.contextmanager
def fleet(stack, folder):
    with contextlib.chdir(folder), _runs(stack, folder):  # so that the pictures show short paths
        yield


@contextlib.contextmanager
def _runs(stack, folder):
    teams = {HEALTHY: "vision", EXPLODED: "language", DEAD: "speech", FINISHED: "vision", RUINED: "speech"}
    jobs = {name: Job(name, team, stack.take_port(), folder) for name, team in teams.items()}
    train(jobs.values(), 480)
    jobs[EXPLODED].model.blocks[2][0].weight.register_hook(lambda gradient: 1e4 * gradient)
    jobs[RUINED].bad_step = 481
    train(jobs.values(), 10)
    jobs.pop(DEAD).fail()
    for name in (FINISHED, RUINED):
        jobs.pop(name).monitor.close()
    port = stack.take_port()
    for _ in range(3):
        train([*jobs.values(), looping := Job(LOOPING, "search", port, folder, 101)], 35)
        looping.fail()
    train([*jobs.values(), looping := Job(LOOPING, "search", port, folder, 101)], 30)
    with looping.monitor, jobs[HEALTHY].monitor, jobs[EXPLODED].monitor:
        train(jobs.values(), 100)
        yield
