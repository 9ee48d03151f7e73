"""A device for tests that have none: every tensor counts as being on it, and is really on the CPU.

It has a queue and a clock of its own. `launch` gives it work and returns at once, and its events and copies are done
only when the work before them is.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradlens_otel.torch_access import copier, device_clock
from gradlens_otel.torch_access.hooks import internals

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

_SYNCHRONISING = ("item", "tolist", "cpu", "nonzero", "masked_select", "__bool__", "__float__", "__int__")


class Device:
    """`waits` lists the monitor's calls that would have waited for it, and `faults` those that would have ended it."""

    def __init__(self, clock=time.monotonic, sleep=time.sleep):
        self.waits, self.faults = [], []
        self.allocated = self.events_made = 0
        self.lagging = False
        self.clock, self._sleep = clock, sleep
        self.busy_until = 0.0
        self._queue = deque()  # of a time, and what is done then
        self._lock = threading.RLock()
        self._capturing = False

    def launch(self, seconds):
        """Queue a kernel. Gives for how long the device had been idle."""
        now = self.clock()
        idle, self.busy_until = max(0.0, now - self.busy_until), max(now, self.busy_until) + seconds
        return idle

    def synchronize(self):
        self._sleep(max(0.0, self.busy_until - self.clock()))
        self.advance()

    def queue(self, action):
        self._queue.append((max(self.clock(), self.busy_until), action))
        self.advance()

    def advance(self):
        with self._lock:
            while self._queue and not self.lagging and self._queue[0][0] <= self.clock():
                when, action = self._queue.popleft()
                action(when)

    def catch_up(self):
        """While `lagging`, the device gets on only here."""
        with self._lock:
            while self._queue:
                when, action = self._queue.popleft()
                action(when)

    def forbid_while_capturing(self, what):
        if self._capturing:
            self.faults.append(what)

    @contextlib.contextmanager
    def capture(self):
        """As a graph's capture, though the work is done. Gives the monitor's operations, which replays would repeat."""
        with Operations() as recorded:
            self._capturing = True
            try:
                yield recorded.names
            finally:
                self._capturing = False


class Event:
    def __init__(self, device, enable_timing=False):
        self._device, self._timing, self._when = device, enable_timing, None
        device.events_made += 1

    def record(self, stream=None):
        self._device.forbid_while_capturing("record")
        self._when = None
        self._device.queue(partial(setattr, self, "_when"))

    def query(self):
        self._device.forbid_while_capturing("query")
        if threading.current_thread().name.startswith("gradlens"):
            self._device.faults.append("a query from another thread")
        self._device.advance()
        return self._when is not None

    def synchronize(self):
        self._device.waits.append("synchronize")

    def elapsed_time(self, end):
        if not (self._timing and self.query() and end.query()):
            self._device.faults.append("elapsed_time")
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._when - self._when)


class Operations(TorchDispatchMode):
    """The monitor's operations, and the most memory that CUDA would need for one of them."""

    def __init__(self):
        super().__init__()
        self.names, self.views, self.most_bytes = [], 0, 0
        self._patch = pytest.MonkeyPatch()

    def __enter__(self):
        self._patch.setattr(
            internals, "_disable_current_modes", contextlib.nullcontext
        )  # or it would hide them
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.undo()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(
            ("torch._", "torch.utils", "torch.functional", __name__)
        ):
            frame = frame.f_back
        passed_on = frame.f_code.co_name == "__torch_function__"  # the model's own call
        if frame.f_globals["__name__"].startswith("gradlens_otel") and not passed_on:
            self.names.append(operation.overloadpacket.__name__)
            self.views += operation.is_view
            self.most_bytes = max(self.most_bytes, _bytes_needed(operation, args, kwargs or {}, result))
        return result


def _bytes_needed(operation, args, kwargs, result):
    name = operation.overloadpacket.__name__
    if operation.is_view:
        return 0
    if name == "count_nonzero":  # it is (x != 0).sum(), and that sum copies to int64
        return 9 * args[0].numel()
    if name == "aminmax" and not args[0].is_contiguous():
        return args[0].nbytes
    if name in ("sum", "linalg_vector_norm") and result.dtype not in (args[0].dtype, torch.float32):
        return result.element_size() * args[0].numel()  # only half to single needs no copy
    return result.nbytes if isinstance(result, torch.Tensor) else 0


def fake_device(patch, **clock):
    """Lasts until `patch`, a MonkeyPatch, is undone."""
    device = Device(**clock)

    def land(self, real=copier.HostCopier.land):
        device.advance()  # which a real one does by itself
        real(self)

    def by_the_monitor():
        frame = sys._getframe(2)
        passed_on = frame.f_code.co_name == "__torch_function__"  # the model's own call
        return frame.f_globals["__name__"].startswith("gradlens_otel") and not passed_on

    def waiting(name, real):
        def call(*args, **kwargs):
            if by_the_monitor():
                device.waits.append(name)
            return real(*args, **kwargs)

        return call

    def copy(to, source, non_blocking=False, real=torch.Tensor.copy_):
        if by_the_monitor():
            if not non_blocking:
                device.waits.append("copy_")
            elif device.lagging or device.busy_until > device.clock():
                sent = source.clone()
                device.queue(lambda _: real(to, sent))
                return to
        return real(to, source)

    def take(tensor, places, real=torch.Tensor.take):
        if places.numel() and int(places.max()) >= tensor.numel():
            device.faults.append("take")  # an assertion in the kernel, which spoils the context
        return real(tensor, places)

    patch.setattr(copier.HostCopier, "land", land)
    patch.setattr(device_clock, "Event", partial(Event, device))
    patch.setattr(device_clock, "current_stream", lambda index: None)
    patch.setattr(copier, "on_host", lambda tensor: False)
    patch.setattr(copier, "gpus_of", lambda tensors: frozenset(0 for _ in tensors))
    for name in _SYNCHRONISING:
        patch.setattr(torch.Tensor, name, waiting(name, getattr(torch.Tensor, name)))
    patch.setattr(torch.Tensor, "copy_", copy)
    patch.setattr(torch.Tensor, "take", take)
    patch.setattr(torch.cuda, "is_initialized", lambda: device._capturing)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: device._capturing)
    patch.setattr(torch.cuda, "get_device_name", lambda index: "a fake")
    patch.setattr(torch.cuda, "memory_stats", lambda index: {"allocated_bytes.all.current": device.allocated})
    patch.setitem(sys.modules, "pynvml", None)
    return device
