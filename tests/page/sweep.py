"""A directory of real runs, in every state."""

import contextlib
import sqlite3
import time
from collections import OrderedDict
from dataclasses import replace

import torch
from torch import nn

from gradlens_otel.history.store.amending import amend
from tests.page.names import HOSTILE
from tests.support.stored import stored


def train(
    directory,
    run,
    steps,
    first=1,
    seed=0,
    fault=None,
    fails=False,
    decay=0.01,
    rate=1e-3,
    saves=(),
    **settings,
):
    """From step 120 on, the fault `hook` multiplies one layer's gradient."""
    torch.manual_seed(seed)
    blocks = [
        OrderedDict(attention=nn.Linear(16, 16), act=nn.Tanh(), feed_forward=nn.Linear(16, 16))
        for _ in range(3)
    ]
    model = nn.Sequential(
        OrderedDict(blocks=nn.Sequential(*map(nn.Sequential, blocks)), head=nn.Linear(16, 1))
    )
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
    with contextlib.suppress(KeyError), stored(model, directory, run=run, **settings) as monitor:
        for step in range(first, first + steps):
            if step == 120 and fault == "hook":
                model.blocks[1].feed_forward.weight.register_hook(lambda gradient: 1e3 * gradient)
            if step == 140 and fault == "hook":
                model.head.weight.data[0, 0] = torch.nan
            x = torch.randn(64, 16)
            (loss := (model(x) - x[:, :1] - 0.3 * torch.randn(64, 1)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss, {"eval_loss": loss} if run == "other-seed" else None, step=step)
            if step in saves:
                torch.save(model.state_dict(), directory / run / f"{step}.pt")
        if fails:
            raise KeyError("lr")


def sweep(directory):
    quiet = {"detectors": {"bad_resume": False, "slowdown": False}}
    train(directory, "base", 200, labels={"team": "speech"}, **quiet)
    train(directory, "hooked", 200, fault="hook", labels={"team": HOSTILE[0]}, **quiet)
    train(directory, "other-seed", 200, seed=1, rate=1e-4, decay=0.1, **quiet)
    train(directory, "restarted", 60, fails=True, **quiet)
    restart = {"restart_cause": "crash", "restart_step": 50, "lost_steps": 10}
    amend(directory / "restarted/rank-0.sqlite", 1, lambda attempt: replace(attempt, **restart))
    train(directory, "restarted", 40, first=51, **quiet)
    train(directory, HOSTILE[0], 30, fails=True, **quiet)
    train(directory, "killed", 50, **quiet)
    with (
        contextlib.closing(sqlite3.connect(directory / "killed/rank-0.sqlite")) as db,
        db,
    ):  # as a kill leaves it
        db.execute(
            "UPDATE attempts SET record = json_set(record, '$.state', 'running', '$.updated', ?)",
            [time.time() - 7200],
        )
    (directory / "damaged").mkdir()
    (directory / "damaged" / "rank-0.sqlite").write_bytes(b"garbage" * 1000)
    (directory / "notes.txt").touch()
