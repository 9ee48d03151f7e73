"""The same loop on the tests' fake device, whose queue the host runs ahead of."""

import time

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.device import fake_device


def ours(plan):
    """Forward, backward and optimizer are kernels. The host sleeps in the other two, and waits every tenth step."""
    with pytest.MonkeyPatch.context() as patch:
        device, took, step = fake_device(patch), dict.fromkeys(plan["usual"], 0.0), 0

        def spend(part):
            seconds = (
                plan["usual"][part] + plan.get("size", 0) * (plan.get("fault") == part and step >= plan["at"])
            ) / 1000
            if part in ("data", "other"):
                device.launch(0)
                time.sleep(seconds)
                seconds = device.launch(0)  # for which the device starved
            else:
                device.launch(seconds)
            took[part] += seconds * (step > 0)

        model = nn.Linear(8, 1)
        model.register_forward_hook(lambda *_: spend("forward"))
        model.weight.register_hook(lambda _: spend("backward"))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: spend("optimizer"))
        rows = torch.randn(16 * plan["steps"], 8)
        loader = torch.utils.data.DataLoader(
            rows, 16, collate_fn=lambda some: spend("data") or torch.stack(some)
        )
        with gl.watch(model, serve=False, store=False) as monitor:
            for x in loader:
                (loss := (model(x) - x[:, :1]).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                spend("other")
                monitor.log(loss)
                if (step := step + 1) % 10 == 0:
                    device.synchronize()
            timing, causes = (
                monitor.timing(),
                [one.cause for one in monitor.explain() if one.incident.kind == "slowdown"],
            )
    found = {part: spent / timing.steps for part, spent in timing.seconds.items()}
    return found, {part: spent / (step - 1) for part, spent in took.items()}, next(iter(causes), None)
