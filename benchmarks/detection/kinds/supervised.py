"""Runs whose loss is what is minimised."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.detection.kinds.trial import mlp, training, update, watch


@training("few_rows", "rate", "nan", "few_rows", "weights")
def classifier(trial):
    teacher = torch.randn(16, 5)

    def rows(count):
        x = torch.randn(count, 16)
        return x, (x @ teacher + 3 * torch.randn(count, 5)).argmax(1)

    model, held_out, few = mlp(16, trial.choose(64, 128), 64, 5), rows(1000), rows(96)
    optimizer = torch.optim.AdamW(model.parameters(), trial.choose(1e-3, 3e-3))
    with watch(model) as monitor:
        for step in trial.steps(900):
            x, y = few if trial.has("few_rows") else rows(96)
            monitor.log(update(optimizer, F.cross_entropy(model(x), y)))
            if step % 30 == 0:
                with torch.no_grad():
                    monitor.log_metrics({"val_loss": F.cross_entropy(model(held_out[0]), held_out[1])})
    return monitor.incidents()


@training("rate", "nan", "weights")
def self_distillation(trial):
    """BYOL: a network predicts its own moving average's view of the same point."""
    online = mlp(16, 64, 16)
    model = nn.ModuleDict({"online": online, "predictor": mlp(16, 32, 16), "average": copy.deepcopy(online)})
    optimizer = torch.optim.Adam(
        [*online.parameters(), *model.predictor.parameters()], trial.choose(3e-4, 1e-3)
    )
    with watch(model) as monitor:
        for _ in trial.steps(700):
            one, other = torch.randn(64, 16) + 0.3 * torch.randn(2, 64, 16)
            with torch.no_grad():
                wanted = F.layer_norm(model.average(other).T, (64,)).T
            monitor.log(update(optimizer, F.mse_loss(model.predictor(online(one)), wanted)))
            with torch.no_grad():
                for slow, fast in zip(model.average.parameters(), online.parameters(), strict=True):
                    slow.lerp_(fast, 0.01)
    return monitor.incidents()
