"""A step's graph and activations are freed when the loop drops them, and not when Python next collects garbage."""

import gc
import math
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gradlens_otel.demo.models import BYTES, Transformer
from tests.support.device import fake_device
from tests.support.training import watch


def step(model, optimizer, scaler, monitor, x, factor):
    """Gives references to what only this call should hold."""
    loss = (output := model(x)).square().mean() * factor
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    monitor.log(loss)
    return [weakref.ref(output), weakref.ref(loss)]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("protect", "scaled"), [(None, False), (None, True), ("rollback", False)])
def test_no_step_leaves_its_tensors_to_the_collector(on_device, protect, scaled, monkeypatch):
    if on_device:
        fake_device(monkeypatch)
    model, held = Transformer(width=16), []
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", enabled=scaled)
    loader = DataLoader(TensorDataset(torch.randint(BYTES, (60, 8))), 2)
    with watch(model, protect=protect) as monitor:
        gc.disable()
        try:
            for number, (x,) in enumerate(loader, 1):
                held.append(
                    step(model, optimizer, scaler, monitor, x, {20: 100, 25: math.nan}.get(number, 1))
                )
            monitor.incidents()
            alive = [number for number, some in enumerate(held, 1) if any(one() is not None for one in some)]
        finally:
            gc.enable()
    assert alive == []
