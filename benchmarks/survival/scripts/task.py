"""The model, the rows and the `--resume` option that the scripts share. A script imports this before torch."""

import argparse
import re
from pathlib import Path

import faults

faults.note_start()

import torch  # noqa: E402

BATCH = 32


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))

    def forward(self, x):
        return (self.layers(x) - x[:, :1] - 0.3 * x.flip(0)[:, 1:2]).square().mean()


def rows(batches, seed=0):
    return torch.randn(batches * BATCH, 8, generator=torch.Generator().manual_seed(seed))


def checkpoint_to_resume():
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", help="a checkpoint, or `latest` for the newest if there is one")
    if (given := parser.parse_args().resume) != "latest":
        return given
    by_step = {int(re.search(r"\d+", path.name)[0]): str(path) for path in Path("saves").glob("*-[0-9]*")}
    return by_step[max(by_step)] if by_step else None
