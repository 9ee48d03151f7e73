import math

import pytest
import torch
from torch import nn

from tests.page.names import HOSTILE
from tests.page.sweep import sweep
from tests.support.browser import chromium, serving
from tests.support.stored import Job, MadeUp, stored
from tests.support.training import mlp


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    job = Job()
    with stored(job.model, directory, run="ruined", deep="2", deep_every=20) as monitor:
        for epoch in range(3):
            monitor.mark(epoch=epoch)
            job.train(monitor, 100, samples=64)
            monitor.checkpoint(f"/data/epoch-{epoch}.pt")
        with torch.no_grad():
            job.model[2].weight[0, 0] = math.nan
        job.train(monitor, 60, samples=64)
    stored(mlp(), directory, run="empty").close()
    model = nn.Sequential()
    for name in HOSTILE:
        model._modules[name] = nn.Linear(4, 4)
    with stored(model, directory, run=HOSTILE[0]) as monitor:
        for step in range(30):
            monitor.mark(**{HOSTILE[1]: HOSTILE[0]})
            if step == 25:
                model[0].weight.data.fill_(math.nan)
                monitor.checkpoint(HOSTILE[1])
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            model.zero_grad()
            monitor.log(loss, dict.fromkeys(HOSTILE, math.inf if step % 2 else step))
    for rank in (0, 1):
        made = MadeUp(directory / "long", layers=30, rank=rank, world_size=2)
        made.add(150_000 if rank == 0 else 500, spike=77_777)
        made.close()
    return directory


@pytest.fixture(scope="session")
def served(runs):
    with serving(runs) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails on any console error or dialog, or a request to anywhere else."""
    troubles, contexts = [], []

    def open_page(url, width=1280, ready=True, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        home = "/".join(url.split("/")[:3])
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(str(error)))
        page.on("dialog", lambda dialog: troubles.append(dialog.message) or dialog.dismiss())
        page.on(
            "request", lambda one: one.url.startswith((home, "data:", "blob:")) or troubles.append(one.url)
        )
        page.goto(url)
        if ready:
            page.wait_for_selector("body[data-ready]", state="attached")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert troubles == []


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    sweep(directory := tmp_path_factory.mktemp("sweep"))
    return directory
