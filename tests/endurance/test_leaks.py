"""Many monitors in one process, as in a sweep or a notebook."""

import json

import pytest

from tests.support.training import python

# In a process of its own, where no other test's threads and garbage come and go.
MANY = """
    import gc, json, logging, os, signal, sys, threading, weakref
    import psutil, torch
    from tests.support.training import mlp, serve, train
    from tests.support.web import fetch

    # Each provider of the OpenTelemetry SDK leaves a fork handler of 0.5 kB, which Python cannot remove.
    def register_at_fork(register=os.register_at_fork, **handlers):
        if not sys._getframe(1).f_globals["__name__"].startswith("opentelemetry.sdk"):
            register(**handlers)

    os.register_at_fork = register_at_fork

    def use(count):
        if count % 50 == 0:  # or garbage that only awaits a full collection would count as a leak
            gc.collect()
        model = mlp()
        with serve(model, store=True, run=f"run-{count % 3}-{count // 30}", handle_sigterm=True) as monitor:
            monitor.on_incident(print)
            train(model, monitor, 2)
            assert monitor.get_stats()["global_grad_norm"] > 0
            if count % 5 == 0:
                assert fetch(monitor.url + "/metrics")[0] == 200
        return weakref.ref(model), weakref.ref(monitor)

    def usage():
        gc.collect()
        sys._clear_type_cache()
        process, loggers = psutil.Process(), [*logging.root.manager.loggerDict.values()]
        hooks = {**vars(torch.nn.modules.module), **vars(sys.modules["torch.optim.optimizer"])}
        return {
            "threads": threading.active_count(),
            "descriptors": process.num_fds(),
            "log filters": sum(len(getattr(logger, "filters", ())) for logger in loggers),
            "global hooks": sum(len(one) for name, one in hooks.items() if name.startswith("_global_") and one),
            "sigterm": repr(signal.getsignal(signal.SIGTERM)),
            "objects": sys.getallocatedblocks(),
            "MiB": process.memory_info().rss / 2**20,
        }

    for count in range(50):
        use(count)
    gc.collect()
    gc.freeze()  # or most of the time goes into scanning torch's own objects
    before = usage()
    references = [reference for count in range(50, 1050) for reference in use(count)]
    gc.collect()
    alive = sum(reference() is not None for reference in references)
    del references
    print(json.dumps([before, usage(), alive]))
"""


@pytest.mark.slow
def test_a_thousand_monitors_leak_nothing():
    done = python(MANY)
    assert done.returncode == 0, done.stderr[-3000:]
    before, after, alive = json.loads(done.stdout)
    assert alive == 0
    assert after.pop("objects") - before.pop("objects") < 1000  # less than one for each monitor
    assert after.pop("MiB") - before.pop("MiB") < 8
    assert after == before
