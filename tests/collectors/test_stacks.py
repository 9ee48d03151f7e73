"""Reading a thread's stack, which on Python 3.11 can deadlock with the garbage collector."""

import gc
import re
import threading
import traceback
import weakref

import pytest

from gradlens_otel.torch_access.stacks import stack_of
from tests.support.training import ROOT, loss_of, mlp, python, watch

# Freeing a `threading.local` takes the lock that `sys._current_frames()` holds. The thresholds move the
# collection through every allocation of the call.
GARBAGE_AT_EVERY_MOMENT = """
    import faulthandler, gc, threading
    from gradlens_otel.torch_access.stacks import stack_of

    faulthandler.dump_traceback_later(30, exit=True)
    gc.freeze()
    for _ in range(5):
        for threshold in range(1, 40):
            done = threading.Event()
            thread = threading.Thread(target=done.wait)
            thread.start()
            gc.collect()
            cycle = [threading.local()]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(threshold)
            assert stack_of(thread.ident)
            gc.set_threshold(700)
            done.set()
            thread.join()
"""


def test_a_collection_during_the_read_is_no_deadlock():
    done = python(GARBAGE_AT_EVERY_MOMENT)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("collecting", [True, False])
def test_the_stack_is_pythons_own_and_the_collector_is_left_as_it_was(collecting):
    gc.enable() if collecting else gc.disable()
    try:
        frames = stack_of(threading.get_ident())
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
    expected = [entry.name for entry in reversed(traceback.extract_stack())]
    assert [frame.f_code.co_name for frame in frames] == ["stack_of", *expected]
    assert len(stack_of(threading.get_ident(), 2)) == 2
    assert stack_of(-1) == []


def test_the_search_for_a_scaler_leaves_no_gradient_in_a_cycle():
    with watch(model := mlp()) as monitor:
        gc.disable()
        try:
            loss_of(model).backward()
            monitor.log(1.0)
            gradient = weakref.ref(model[0].weight.grad)
            model.zero_grad()
            assert gradient() is None
        finally:
            gc.enable()


def test_nothing_else_reads_other_threads_frames():
    sources = [*(ROOT / "gradlens_otel").rglob("*.py"), *(ROOT / "exporters").rglob("*.py")]
    users = [path.name for path in sources if re.search(r"_current_(frames|exceptions)", path.read_text())]
    assert users == ["stacks.py"]
