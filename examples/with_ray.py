"""Two workers on a local Ray cluster: python with_ray.py"""

import os
import tempfile

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

from gradlens_otel.integrations.ray import monitored


def train():
    model = prepare_model(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(640, 16), batch_size=32):
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), f"{folder}/model.pt")
        ray.train.report({"loss": loss.item()}, checkpoint=ray.train.Checkpoint.from_directory(folder))


ray.init(address="local", num_cpus=3, include_dashboard=False)
TorchTrainer(
    monitored(train, directory=os.path.abspath("gradlens-runs")),
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(name="regression", storage_path=os.path.abspath("ray-results")),
).fit()
