"""What goes wrong during the soak, and how Prometheus can tell that it did."""

import contextlib
import resource
import socket
import threading
import time
from unittest import mock

from gradlens_otel.guard import MAX_ERRORS_IN_A_ROW
from gradlens_otel.history.store.writer import Writer
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.sample_builder import SampleBuilder

YEAR = 365 * 86400


@contextlib.contextmanager
def full_disk(trainer):
    """The kernel refuses every write beyond a file's first page."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def hung_write(trainer):
    released, write = threading.Event(), Writer.write

    def hang(writer, batch):
        trainer.write_hangs.set()
        released.wait()
        write(writer, batch)

    with mock.patch.object(Writer, "write", hang):
        yield
    released.set()
    trainer.write_hangs.clear()


def shifted_clock(seconds):
    real = time.time_ns
    shifted = {"time": lambda: real() / 1e9 + seconds, "time_ns": lambda: real() + seconds * 10**9}
    return mock.patch.multiple(time, **shifted)


def failing(owner, name):
    def fail(*_):
        raise RuntimeError("planted by the soak")

    return mock.patch.object(owner, name, fail)


@contextlib.contextmanager
def worker_switched_off(trainer):
    """A batch of steps fails as one, and timing alone may give a short stretch too few batches."""
    with failing(SampleBuilder, "read"), mock.patch.object(trainer, "unbatched_steps", MAX_ERRORS_IN_A_ROW):
        yield


# Each takes the trainer, in its process, and lasts for a `with` block.
INSIDE = {
    "disk fills": full_disk,
    "write hangs": hung_write,
    "clock jumps ahead": lambda trainer: shifted_clock(YEAR),
    "clock jumps back": lambda trainer: shifted_clock(-YEAR),
    "worker fails": lambda trainer: failing(LiveDetection, "tick"),
    "worker fails for good": worker_switched_off,
    "users' code raises": lambda trainer: mock.patch.object(trainer, "users_raise", True),
}


@contextlib.contextmanager
def hanging_clients(ports):
    """They say nothing, stop half way through a request, or never read the answer."""
    requests = (b"", b"GET /metrics HTTP/1.1\r\nHost:", b"GET /metrics HTTP/1.1\r\nHost: soak\r\n\r\n")
    with contextlib.ExitStack() as clients:
        for port in ports:
            for request in requests * 8:
                clients.enter_context(socket.create_connection(("127.0.0.1", port), 30)).sendall(request)
        yield


def _errors(component):
    return f'gradlens_errors_total{{component="{component}"}}'


# Each of these must rise, in every process, while the trouble lasts.
EVIDENCE = {
    "collector dies": [_errors("otlp")],
    "disk fills": [_errors("store")],
    "clock jumps ahead": [f"gradlens_last_step_timestamp_seconds - time() > bool {YEAR // 2}"],
    "clock jumps back": [f"time() - gradlens_last_step_timestamp_seconds > bool {YEAR // 2}"],
    "worker fails": [_errors("pipeline")],
    "worker fails for good": ['1 - gradlens_collector_up{collector="pipeline"}'],
    "users' code raises": [_errors("callbacks"), _errors("metric")],
}
