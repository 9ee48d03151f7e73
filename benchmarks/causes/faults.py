"""Plants real faults in real small models, and counts how often explain() names the right cause first.

The rules were written against the demo's models with seeds below 100, which `--development` runs. The models
here, with seeds from 100 on, were not used for that.
"""

import sys
import tempfile
from collections import Counter

import torch
from torch import nn
from torch.nn import functional as F

import gradlens_otel as gl
from benchmarks.faults import FAULT_STEP, LEAK_PATIENCE, PATIENCE
from gradlens_otel.demo.faults import FAULTS, STALL_AFTER
from gradlens_otel.demo.models import BYTES
from gradlens_otel.demo.training import MODELS, Training

RIGHT = {
    "high_lr": "learning_rate",
    "nan_batch": "bad_batch",
    "poisoned_weight": "corrupt_weights",
    "fp16_overflow": "overflow",
    "dying_relus": "dead_units",
    "deep_sigmoid": "fades_with_depth",
    "left_out_layer": "not_in_optimizer",
    "no_zero_grad": "gradients_not_cleared",
    "hung_loader": "data_loader",
    "memory_leak": "memory_leak",
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Linear(BYTES, 24), nn.GRU(24, 48, batch_first=True)
        self.middle, self.head = nn.Linear(48, 96), nn.Linear(96, BYTES)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            state = self.gru(self.embed(x))[0]
        return self.head(F.relu(self.middle(state)))


class Residual(nn.Module):
    """Dilated causal convolutions with batch normalisation."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(BYTES, 32)
        self.convolutions = nn.ModuleList(nn.Conv1d(32, 32, 2, dilation=gap) for gap in (1, 2))
        self.norms = nn.ModuleList(nn.BatchNorm1d(32) for _ in self.convolutions)
        self.middle, self.head = nn.Linear(32, 80), nn.Linear(80, BYTES)

    def forward(self, x):
        x = self.stem(x).mT
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = x + F.gelu(norm(convolution(F.pad(x, (convolution.dilation[0], 0)))))
        return self.head(self.middle(x.mT).relu())


class PostNorm(nn.Module):
    """Torch's own encoder layer, with dropout."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(BYTES, 32), nn.Linear(32, BYTES)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 96, dropout=0.05, batch_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        return self.head(self.encoder(self.embed(x), mask, is_causal=True))


def sigmoids(width, depth):
    layers = [
        one for size in (BYTES, *[width] * (depth - 1)) for one in (nn.Linear(size, width), nn.Sigmoid())
    ]
    return nn.Sequential(*layers, nn.Linear(width, BYTES))


HELD_OUT = {  # the model, its layer that a ReLU follows, its optimizer, and a sigmoid net's width and depth
    "gru": (Recurrent, "middle", lambda parameters: torch.optim.RMSprop(parameters, 2e-3), (40, 10)),
    "residual": (
        Residual,
        "middle",
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        (96, 14),
    ),
    "post_norm": (
        PostNorm,
        "encoder.linear1",
        lambda parameters: torch.optim.Adam(parameters, 3e-3),
        (24, 16),
    ),
}


class HeldOut(Training):
    middle = ""

    def __init__(self, name, seed, fault):
        super().__init__("mlp", seed, fp16=fault.fp16)
        kind, self.middle, optimizer, size = HELD_OUT[name]
        self.model = sigmoids(*size) if fault.sigmoid else kind()
        self.optimizer = optimizer(self.model.parameters())


def trial(name, training, directory, at=FAULT_STEP):
    """The live and the stored explanation of the first incident since the fault, or two Nones."""
    fault = FAULTS[name]
    at = 1 if fault.from_the_start else at
    end = at + (LEAK_PATIENCE if name == "memory_leak" else PATIENCE)
    stall_after = STALL_AFTER if name == "hung_loader" else None

    def since_the_fault(incident):
        by_a_busy_host = incident.kind == "slowdown"
        return incident.severity != "info" and incident.detected_step >= at - 1 and not by_a_busy_host

    with gl.watch(training.model, serve=False, directory=directory, stall_after=stall_after) as monitor:
        for step, batch in enumerate(monitor.track(fault.batches(training, end, at)), 1):
            monitor.log(training.step(batch), samples=len(batch.targets))
            # As in real use, the monitor is some steps behind.
            found = list(filter(since_the_fault, monitor.incidents())) if step % 20 == 0 else []
            if found and step >= found[0].detected_step + 30:
                break
    both = (monitor.explain(), gl.open_run(monitor.directory).explain())
    return [next((one for one in told if since_the_fault(one.incident)), None) for told in both]


def table(options):
    """True if nine in ten are right."""
    print("| fault | right cause first | otherwise |\n|---|---|---|")
    right = total = 0
    for name in [name for name in RIGHT if name in (options.fault or RIGHT)]:
        fault, causes = FAULTS[name], Counter()
        for model in MODELS if options.development else HELD_OUT:
            for seed in range(options.seeds):
                training = (
                    fault.training(model, seed) if options.development else HeldOut(model, 100 + seed, fault)
                )
                with tempfile.TemporaryDirectory() as directory:
                    live, stored = trial(name, training, directory)
                cause = "no incident" if live is None else live.cause
                causes[cause if live is None or stored.cause == cause else "live and stored differ"] += 1
                if options.verbose and (cause != RIGHT[name] or not seed):
                    print(name, model, seed, live, sep="\n", file=sys.stderr)
        runs, hits = causes.total(), causes.pop(RIGHT[name], 0)
        right, total = right + hits, total + runs
        others = ", ".join(f"{cause} ({count})" for cause, count in causes.most_common())
        print(f"| {name} | {hits} of {runs} | {others} |", flush=True)
    print(f"| all | {right} of {total} | |")
    return right >= 0.9 * total
