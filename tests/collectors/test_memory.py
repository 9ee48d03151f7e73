"""Which memory is judged for leaks, and at which step."""

import mmap
import sys
import threading

import psutil
import pytest

import gradlens_otel as gl
from gradlens_otel import catalog
from gradlens_otel.collectors.system.memory import Memory, Readings, read_memory
from gradlens_otel.worker import analysis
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


def test_a_step_that_is_judged_late_gets_the_reading_from_before_it():
    readings = Readings()
    for second in range(1, 6):
        readings.add(second, Memory(10 * second, 100 * second, {}))
    readings.add(6, None)
    taken = [readings.take(time) for time in (0.5, 1.5, 1.6, 4.5, 9)]
    assert taken == [(None, None), (10, 100), (None, None), (40, 400), (50, 500)]


def test_memory_is_judged_while_the_figures_lag(monkeypatch):
    device, model, reads = fake_device(monkeypatch), mlp(), threading.Semaphore(0)
    monkeypatch.setattr(analysis, "read_memory", lambda devices: (reads.release(), read_memory(devices))[1])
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
