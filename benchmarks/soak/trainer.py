"""A training process of the soak. It does what the supervisor asks, a stretch of steps at a time."""

import contextlib
import gc
import hashlib
import itertools
import math
import multiprocessing
import os
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import gradlens_otel as gl
from benchmarks.soak.troubles import INSIDE
from tests.support.sharding import fully_shard, init_device_mesh

STORE_MEGABYTES = 2
CHUNK = 100  # batches that a worker hands over at once, or the loader would take most of the time
EPOCH = 100  # chunks, after which new workers are forked


class Chunks:
    def __getitem__(self, index):
        return np.random.default_rng(index).standard_normal((CHUNK, 16, 8), np.float32)


def batches(first, steps):
    chunks = range(first, first + math.ceil(steps / CHUNK))
    for start in range(0, len(chunks), EPOCH):
        options = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": np.asarray}
        for chunk in DataLoader(Chunks(), None, sampler=chunks[start : start + EPOCH], **options):
            yield from torch.from_numpy(chunk)


class Unreadable:
    def __float__(self):
        raise RuntimeError("a user's metric")


class Trainer:
    def __init__(self, rank, world_size, port):
        self.rank, self.keys = rank, None
        self.monitor = None
        self.users_raise = False
        self.unbatched_steps = 0  # so many of a stretch's first steps reach the worker one by one
        self.write_hangs = threading.Event()
        self._troubles = contextlib.ExitStack()
        if world_size > 1:
            self.keys = dist.TCPStore("127.0.0.1", port, world_size, is_master=rank == 0)
            dist.init_process_group("gloo", store=self.keys, rank=rank, world_size=world_size)
        self._begin()

    def watch(self, **settings):
        """Start again from the first weights, under a monitor."""
        self._begin()
        self.monitor = gl.watch(self._model, store_megabytes=STORE_MEGABYTES, **settings)
        self.monitor.on_incident(self._users_code)
        self.monitor.metric("output")(self._users_code)

    def train(self, steps, seconds=0.0):
        """Take `steps` steps, spread over at least `seconds`."""
        began, monitor = time.monotonic(), self.monitor
        for count, batch in enumerate(
            itertools.islice(batches(self._step + self.rank * 10**9, steps), steps)
        ):
            loss = nn.functional.mse_loss(self._model(batch), torch.rand(16, 4).add_(batch[:, :4]))
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            if monitor is not None:
                # One wrong figure opens an incident for the callback, and leaves the training alone.
                logged = math.nan if self.users_raise and count == 0 else loss
                monitor.log(logged, {"mine": Unreadable() if self.users_raise else count}, samples=16)
                if count < self.unbatched_steps:
                    monitor.get_stats()
            if count % 10 == 0 and (ahead := began + seconds * count / steps - time.monotonic()) > 0:
                time.sleep(ahead)
        self._step += steps

    def begin_troubles(self, names):
        for name in INSIDE.keys() & names:
            self._troubles.enter_context(INSIDE[name](self))

    def is_write_hung(self):
        return self.write_hangs.is_set()

    def end_troubles(self):
        self._troubles.close()

    def usage(self):
        self.monitor.get_stats()
        gc.collect()
        process, seen = psutil.Process(), []
        for _ in range(20):  # the least of several, since a scrape or a push holds some for a moment
            seen.append((process.num_threads(), process.num_fds(), self.keys.num_keys() if self.keys else 0))
            time.sleep(0.03)
        usage = dict(zip(("threads", "descriptors", "keys"), map(min, zip(*seen, strict=True)), strict=True))
        return usage | {
            "MiB": round(process.memory_info().rss / 2**20, 1),
            "objects": sys.getallocatedblocks(),
        }

    def weights(self):
        parts = (one.to_local() if self.keys else one for one in self._model.state_dict().values())
        return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()

    def close(self):
        """Gives the seconds that it took."""
        began = time.monotonic()
        self.monitor.close()
        return time.monotonic() - began

    def _begin(self):
        torch.manual_seed(0)
        self._model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        if self.keys:
            fully_shard(self._model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)
        self._step = 0

    def _users_code(self, _):
        if self.users_raise:
            raise RuntimeError("a user's function")
        return 1.0


def _obey(pipe, environment, *place):
    os.environ.update(environment)
    sys.dont_write_bytecode = True  # a full disk would leave it cut short
    torch.set_num_threads(1)
    trainer = Trainer(*place)
    while order := pipe.recv():
        name, arguments, options = order
        try:
            pipe.send((getattr(trainer, name)(*arguments, **options), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
    if trainer.keys:
        dist.barrier()
        dist.destroy_process_group()


class Remote:
    """A `Trainer` in a process of its own."""

    def __init__(self, environment, rank, world_size, port):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_obey, args=(theirs, environment, rank, world_size, port))
        self.process.start()
        theirs.close()

    def ask(self, name, *arguments, **options):
        self._pipe.send((name, arguments, options))

    def has_answer(self):
        return self._pipe.poll()

    def answer(self):
        result, error = self._pipe.recv()
        if error:
            raise RuntimeError(f"An exception reached the training loop:\n{error}")
        return result

    def dismiss(self):
        self._pipe.send(None)

    def close(self):
        self.process.kill()
        self.process.join()
