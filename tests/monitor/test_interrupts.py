"""What the user's signal handler raises reaches the user, at whatever moment, and spoils nothing."""

import contextlib
import functools
import itertools
import math
import os
import signal
import sys

import pytest
import torch

import gradlens_otel as gl
from tests.support.training import assert_norms, float64_norms, loss_of, mlp, python, serve
from tests.support.web import scrape

OURS = os.path.dirname(gl.__file__)


class Saver:
    def __call__(self, *_):
        raise self.kind("time is up")


def once(kind, number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise kind("time is up")


def handlers(kind):
    saver = Saver()
    saver.kind = kind
    return saver, functools.partial(once, kind)


def interrupted(action, moment):
    """Runs `action`, with a real signal as our code begins its `moment`th call. True if there was such a call."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(OURS):
            calls += 1
            if calls == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls >= moment


@pytest.fixture(autouse=True)
def _handler_is_put_back():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("sampled", [False, True])
def test_an_interrupt_at_any_moment_of_a_step_arrives(kind, sampled):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    settings = {"activations_every": 1, "deep": "2"} if sampled else {"activations_every": 10**6}

    def step():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        monitor.clip_grad_norm_(1e9)
        optimizer.step()
        monitor.log(loss, {"accuracy": 0.5}, samples=32, step=moment)
        with monitor.phase("eval"):
            monitor.get_stats()

    with serve(model, detectors={"loss_divergence": False}, **settings) as monitor:
        monitor.on_incident(lambda incident: None)
        moment, lost = 1, []
        step()
        while True:
            signal.signal(signal.SIGUSR1, handlers(kind)[moment % 2])
            try:
                if not interrupted(step, moment):
                    break
                lost.append(moment)
            except kind as error:
                assert str(error) == "time is up"  # noqa: PT017
            assert torch.is_grad_enabled(), moment
            moment += 1
        assert (lost, moment > 100) == ([], True)

        optimizer.zero_grad()
        loss_of(model).backward()
        monitor.log(math.nan)
        assert_norms(monitor, float64_norms(model))
        metrics = scrape(monitor.url)  # from another thread, which a held lock would leave without figures
    assert metrics.value("gradlens_run_verdict", verdict="warning") == 1
    assert not any(metrics.by("component", "gradlens_errors_total").values())


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_an_interrupt_while_attention_and_adam_are_read_spoils_nothing(stride):
    model = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    optimizer, inputs = torch.optim.Adam(model.parameters(), 1e-5), torch.randn(2, 4, 8)

    def step():
        optimizer.zero_grad()
        (loss := model(inputs)[..., 0].square().mean()).backward()
        optimizer.step()
        monitor.log(loss)

    signal.signal(signal.SIGUSR1, handlers(ValueError)[0])
    with serve(model, activations_every=1) as monitor, torch.device("cpu"):
        for moment in itertools.count(1, stride):
            step()
            step()
            assert torch._C._len_torch_function_stack() == 1, moment  # the device's mode, and not ours
            with contextlib.suppress(ValueError):
                assert not interrupted(step, moment), f"the interrupt at {moment} was lost"
                break
            assert torch.is_grad_enabled(), moment
        monitor.get_stats()
        metrics = scrape(monitor.url)
    assert moment > 100
    assert metrics.by("layer", "gradlens_layer_attention_logit_max")
    assert not any(metrics.by("component", "gradlens_errors_total").values())


def test_judging_comes_back_after_a_shortage_of_descriptors(tmp_path):
    result = python(f"""
        import contextlib, os, resource, torch, gradlens_otel as gl
        from tests.support.stored import Job, stored
        job, held = Job(), []
        job.train(gl.watch(job.model, enabled=False), 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with stored(job.model, {str(tmp_path)!r}) as monitor:
            folder = monitor.directory
            for _ in range(12):
                with contextlib.suppress(OSError):
                    while True:
                        held.append(os.open(os.devnull, os.O_RDONLY))
                job.train(monitor, 1)
                monitor.get_stats()
            list(map(os.close, held))
            job.train(monitor, 3, before_update=lambda loss: loss * torch.nan)
        run = gl.open_run(folder)
        print(run.state, len(run.steps()["step"]), run.verdict.headline)
    """)
    assert result.stdout.startswith("finished 15 NaN or infinity since step 13"), result.stderr
