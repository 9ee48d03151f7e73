"""A small classifier. It saves a checkpoint every 100 steps, and can resume from one."""

import argparse
import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--resume", help="a checkpoint to continue from")
parser.add_argument("--bad-sample", type=int, help="fault: make this sample all zeros")
parser.add_argument("--kill-at", type=int, help="fault: get killed at this step, unless resumed")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(600 * 32, 20)
labels = (inputs @ torch.randn(20, 4)).argmax(1)
if args.bad_sample is not None:
    inputs[args.bad_sample] = 0


class Normalize(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(20, 64, bias=False)
        self.normalize = Normalize()
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        return self.head(self.normalize(self.embed(x).relu()))


model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
done = 0
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

remaining = range(done * 32, len(inputs))
loader = DataLoader(TensorDataset(inputs, labels), batch_size=32, sampler=remaining)
folder = os.path.join("checkpoints", os.environ.get("GRADLENS_RUN", ""))
os.makedirs(folder, exist_ok=True)

for step, (x, y) in enumerate(loader, done + 1):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.2f}", flush=True)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{folder}/step-{step}.pt")
    if step == args.kill_at and not args.resume:
        os.kill(os.getpid(), signal.SIGKILL)
