"""The models that overhead is measured on, each with one fixed random batch."""

import torch
from torch import nn

from gradlens_otel.demo.models import Transformer


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)

    def forward(self, x):
        return self.relu(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))) + self.shortcut(x))


def mlp():
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, torch.randn(64, 784), torch.randint(10, (64,))


def cnn():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    stem = (nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    blocks = map(BasicBlock, widths, widths[1:])
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def transformer(blocks, width, heads, batch):
    return lambda: (Transformer(blocks, width, heads, batch[1]), *torch.randint(256, (2, *batch)))


def compiled(workload):
    def make():
        model, *batch = WORKLOADS[workload]()
        return torch.compile(model, dynamic=False), *batch

    return make


WORKLOADS = {
    "mlp": mlp,
    "deep": transformer(48, 32, 2, (2, 16)),
    "gpt": transformer(4, 256, 4, (4, 128)),
    "cnn": cnn,
    "gpt-compiled": compiled("gpt"),
    "deep-x10": transformer(480, 32, 2, (2, 16)),
    "gpt-x10": transformer(10, 512, 8, (4, 128)),
}
USUAL = ("mlp", "deep", "gpt", "cnn", "gpt-compiled")
