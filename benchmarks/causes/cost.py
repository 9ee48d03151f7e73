"""What it costs an ordinary step that its batch and its operation could be named."""

import itertools
import tempfile

import torch

import gradlens_otel as gl
from benchmarks.turns import hold_no_batches, median_and_interval, train
from benchmarks.workloads import WORKLOADS

_MOST = 15.0  # microseconds


def cost(workload, loaded, turns=150):
    """Microseconds of all threads' CPU time, with a 95% interval. One monitor takes turns with and without."""
    torch.set_flush_denormal(True)
    tiny = torch.nn.Linear(8, 2), torch.randn(4, 8), torch.zeros(4, dtype=torch.long)
    model, inputs, targets = WORKLOADS[workload]() if workload in WORKLOADS else tiny
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    loader = torch.utils.data.DataLoader(range(10**8), len(inputs), collate_fn=lambda _: (inputs, targets))
    batches = iter(loader) if loaded else itertools.repeat((inputs, targets))
    with (
        tempfile.TemporaryDirectory() as folder,
        gl.watch(model, directory=folder, serve=False, activations_every=10**9) as monitor,
    ):
        tracker, witness = monitor._session.tracker, monitor._session.recorder._witness
        timer, loaders, subscribers = tracker.timer, tracker.loaders, tracker.timer.subscribers

        def turn(steps=128):
            return train(model, optimizer, batches, monitor, steps)

        turn(1200)
        added = []
        for _ in range(turns):
            with_it = turn()
            hold_no_batches(monitor)
            added.append(with_it - turn())
            del witness.end_step
            timer.subscribers = subscribers
            witness.clear(), loaders.detach(), loaders.attach()
    return median_and_interval(added)


def table(options):
    print("| model | batches from | microseconds added | 95% interval |\n|---|---|---|---|")
    figures = []
    for workload, loaded in itertools.product(
        ["tiny"] if options.development else ["tiny", "mlp"], (False, True)
    ):
        middle, low, high = cost(workload, loaded)
        figures.append(middle)
        source = "a DataLoader" if loaded else "the loop"
        print(f"| {workload} | {source} | {middle:.1f} | {low:.1f} to {high:.1f} |", flush=True)
    return max(figures) <= _MOST
