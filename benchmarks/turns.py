"""What one piece of a monitor adds to a step, from turns with and without it."""

import time

import numpy as np
from torch.nn import functional as F


def train(model, optimizer, batches, monitor, steps):
    """Microseconds of all threads' CPU time in a step."""
    began = time.process_time()
    for _ in range(steps):
        x, y = next(batches)
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss)
    monitor.get_stats()
    return 1e6 * (time.process_time() - began) / steps


def hold_no_batches(monitor):
    """Switch off all that names a batch or an operation."""
    tracker, witness = monitor._session.tracker, monitor._session.recorder._witness
    tracker.loaders.drawing.undo()
    tracker.loaders.on_batch, witness.end_step = None, lambda step: ()
    tracker.timer.subscribers = tuple(one for one in tracker.timer.subscribers if one is not witness)


def median_and_interval(added):
    medians = np.median(np.random.default_rng(0).choice(added, (1000, len(added))), axis=1)
    return np.median(added), *np.percentile(medians, (2.5, 97.5))
