"""Which memory is judged for leaks, and at which step."""

import itertools
import mmap
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import gradlens_otel as gl
from gradlens_otel import catalog
from gradlens_otel.collectors.system.children import Children
from gradlens_otel.collectors.system.memory import Memory, read_memory
from gradlens_otel.guard import Health
from gradlens_otel.records import Sample
from gradlens_otel.worker.series import system
from tests.support.device import fake_device
from tests.support.training import mlp, train, watch

SIZE = 64 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells mapped files apart")


def growth(mapping):
    """Of the memory that is judged, and of the gauge, as shares of the mapping's size."""
    with mapping:
        before = read_memory(frozenset())
        assert not any(mapping[:: mmap.PAGESIZE])
        after = read_memory(frozenset())
    gauge = after.series[catalog.HOST_MEMORY][()] - before.series[catalog.HOST_MEMORY][()]
    return (after.host - before.host) / SIZE, gauge / SIZE


@on_linux
def test_a_mapped_files_pages_are_resident_but_not_judged(tmp_path):
    with open(tmp_path / "tokens.bin", "w+b") as file:
        file.truncate(SIZE)
        if on_tmpfs(tmp_path):
            pytest.skip("files here are shared memory")
        assert growth(mmap.mmap(file.fileno(), SIZE)) == pytest.approx((0, 1), abs=0.25)


def on_tmpfs(path):
    mounts = [one for one in psutil.disk_partitions(all=True) if path.is_relative_to(one.mountpoint)]
    return max(mounts, key=lambda one: len(one.mountpoint)).fstype == "tmpfs"


@on_linux
def test_shared_memory_is_judged_since_kept_batches_lie_there():
    assert growth(mmap.mmap(-1, SIZE)) == pytest.approx((1, 1), abs=0.25)


@on_linux
@pytest.mark.parametrize("deleted", [False, True])
def test_data_that_is_mapped_from_tmpfs_is_judged_only_if_the_process_alone_keeps_it(deleted):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="torch_tokens", delete=not deleted) as file:
        file.truncate(SIZE)
        if deleted:
            os.remove(file.name)
        assert growth(mmap.mmap(file.fileno(), SIZE)) == pytest.approx((int(deleted), 1), abs=0.25)


@on_linux
@pytest.mark.parametrize("name", [None, "torch_123_4567890_8"], ids=["by descriptor", "by file"])
def test_torchs_shared_tensors_are_judged(name):
    before = read_memory(frozenset()).host
    file = name and Path("/dev/shm", name.replace("123", str(os.getpid())))
    try:
        kept = torch.from_file(str(file), True, SIZE // 4) if file else torch.empty(SIZE // 4).share_memory_()
        kept.fill_(1)
        assert (read_memory(frozenset()).host - before) / SIZE == pytest.approx(1, abs=0.25)
    finally:
        if file:
            file.unlink()


WORKER = f"""
import os, sys
inherited, kept = bytearray(b"x") * {SIZE}, []
if os.fork():
    os.wait()
    sys.exit()
print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@on_linux
def test_what_a_grandchild_gains_counts_and_what_it_inherits_or_copies_does_not():
    children, clock = Children(), itertools.count(0, 1000)

    def gained():
        return next(one for _ in range(1000) if (one := children.poll(next(clock))) is not None) / SIZE

    with subprocess.Popen([sys.executable, "-c", WORKER], stdin=-1, stdout=-1, text=True, bufsize=1) as child:
        child.stdout.readline()
        seen = [gained()]
        for line in ("inherited[::4096] = bytes(len(inherited) // 4096)", "kept.append(bytes(inherited))"):
            print(line, file=child.stdin)
            child.stdout.readline()
            seen.append(gained())
    assert [*seen, gained()] == pytest.approx([0, 0, 1, 0], abs=0.25)


def test_a_step_that_is_judged_late_gets_the_reading_from_before_it(monkeypatch):
    readings = [*(Memory(10 * second, 100 * second, {}) for second in range(1, 6)), None]
    monkeypatch.setattr(system, "read_memory", lambda devices: readings.pop(0))
    reader = system.System(None, lambda: SimpleNamespace(devices=frozenset()), Health())
    for second in range(1, 7):
        monkeypatch.setattr(system, "time", SimpleNamespace(monotonic=lambda ended=second: ended))
        reader.tick(second - 0.75)  # the read is slow, and a step that ends during it comes before it
    reader.stamp(samples := [Sample(1, time=time) for time in (0.5, 1.5, 1.6, 4.5, 9)])
    taken = [
        (one.figures.get("host_memory_bytes"), one.figures.get("device_memory_bytes")) for one in samples
    ]
    assert taken == [(None, None), (10, 100), (None, None), (40, 400), (50, 500)]


def test_a_leak_in_the_workers_reaches_the_store_and_the_explanation(monkeypatch):
    model, gained, polls = mlp(), [0.0], threading.Semaphore(0)
    monkeypatch.setattr(Children, "poll", lambda children, now: (gained[0], polls.release())[0])
    with watch(model, store=True, detectors={"memory_growth": {"steps": 1}}) as monitor:
        for step in range(10):
            gained[0] = step * 2.0**30
            while polls.acquire(blocking=False):
                pass
            assert all(polls.acquire(timeout=20) for _ in range(2))
            train(model, monitor, 1)
    run = gl.open_run(monitor.directory)
    assert run.steps()["worker_memory_bytes"].tolist() == [step * 2.0**30 for step in range(10)]
    assert [one.cause for one in run.explain()] == ["worker_leak"]


def test_memory_is_judged_while_the_figures_lag(monkeypatch):
    device, model, reads = fake_device(monkeypatch), mlp(), threading.Semaphore(0)
    monkeypatch.setattr(system, "read_memory", lambda devices: (reads.release(), read_memory(devices))[1])
    device.lagging = True
    with watch(model, store=True) as monitor:
        for step in (1, 2, 3):
            device.allocated = step
            while reads.acquire(blocking=False):
                pass
            assert reads.acquire(timeout=20)
            assert reads.acquire(timeout=20)
            train(model, monitor, 1)
        device.catch_up()
    assert gl.open_run(monitor.directory).steps()["device_memory_bytes"].tolist() == [1, 2, 3]
