"""The bottleneck and its advice, the causes of a slowdown, and how two runs differ."""

import gc
import json
import logging

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import gradlens_otel as gl
from gradlens_otel.cli import main
from gradlens_otel.collectors.system.cores import usable_cores
from gradlens_otel.diagnosis.advice import Use
from gradlens_otel.diagnosis.differences import pace_of
from gradlens_otel.diagnosis.timing import timing_of
from gradlens_otel.records import TimeFacts
from gradlens_otel.torch_access import pauses
from tests.support.training import counting_backend, watch


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def stored(job, folder, name, steps=20, **seconds):
    for part, spent in seconds.items():
        job.seconds[part] = spent
    with watch(job.model, store=True, directory=folder, run=name) as monitor:
        job.train(monitor, steps)
    return monitor.directory


@pytest.mark.parametrize(("data", "bottleneck"), [(4, None), (5, "data")])
def test_explain_ends_with_the_bottleneck_from_a_quarter_on(job, tmp_path, data, bottleneck):
    folder = stored(job, tmp_path, "job", data=data, other=0)
    told, run = command("explain", folder).output, gl.open_run(folder)
    assert (run.timing().bottleneck, run.verdict.level, run.incidents()) == (bottleneck, "healthy", [])
    assert (
        ("Bottleneck: data. In all, 26% of the time is lost." in told)
        == ("num_workers" in told)
        == bool(bottleneck)
    )
    assert json.loads(command("timing", folder, "--json").output)["seconds"]["data"] == 19 * data
    assert ["backward", "76", "s", "4", "s"] in [
        line.split()[:5] for line in command("timing", folder).output.splitlines()
    ]


def test_the_start_of_each_epoch_is_told_from_slow_batches(job):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            job.sleep(200)
            return iter(torch.randn(5, 8))

    with watch(job.model) as monitor:
        for _ in range(3):
            for x in torch.utils.data.DataLoader(Rows()):
                job.step(monitor, x)
    assert monitor.timing().seconds["data"] == 400
    assert "100% is for the DataLoader's start at each epoch" in " ".join(str(monitor.explain()).split())


@pytest.mark.parametrize(
    ("seconds", "facts", "bottleneck", "words"),
    [
        ({"data": 60}, {"workers": 2, "cores": 8}, "data", "has 8 cores. Raise num_workers"),
        ({"data": 60}, {"workers": 8, "cores": 2.5}, "data", "8 workers, and this rank has only 2.5 cores"),
        ({"data": 60}, {"workers": 2, "epoch_start": 50}, "data", "persistent_workers=True"),
        (
            {"data": 60},
            {"workers": 2, "epoch_start": 50, "persistent": True},
            "data",
            "before the first batch",
        ),
        ({"other": 60}, {}, "other", "such as a teacher's"),
        ({"other": 60}, {"rolls_out": True}, None, ""),
        ({"other": 60, "gc": 55}, {}, "gc", "gc.freeze()"),
        (
            {"compile": 30},
            {"recompile_count": 7, "recompile_reason": "size"},
            "compile",
            "7 times. Its last reason: size.",
        ),
        ({"eval": 20, "checkpoint": 25}, {}, "checkpoint", "Save less often"),
        ({"generate": 500, "data": 1}, {}, None, ""),
        ({}, {}, None, "No DataLoader was seen"),
    ],
)
def test_advice_fits_what_was_seen(seconds, facts, bottleneck, words):
    steps = {"forward": 100 - seconds.get("data", 0) - seconds.get("other", 0)}
    timing = timing_of(Use(steps | seconds, TimeFacts(10, 100, **facts)), 10)
    assert (timing.bottleneck, words in timing.advice, bool(timing.advice)) == (bottleneck, True, bool(words))


@pytest.mark.parametrize(
    ("wait", "words"), [(1, "waits for rank 2, which spends more time in data"), (45, "No rank stands out")]
)
def test_the_rank_that_others_wait_for_is_named(wait, words):
    def rank(waited):
        return Use(
            {"data": 50 - waited, "forward": 20, "backward": 30 + waited, "ranks": waited}, TimeFacts(10, 100)
        )

    assert words in timing_of(rank(50), 10, {1: rank(49), 2: rank(wait)}).advice


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "50000 100000\n"}, 0.25),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ({"cpu.max": "max 100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_two_ranks_share_their_containers_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def slowdown_of(monitor):
    (live,) = [one for one in monitor.explain() if one.incident.kind == "slowdown"]
    (kept,) = [one for one in gl.open_run(monitor.directory).explain() if one.incident.kind == "slowdown"]
    assert (kept.cause, kept.evidence) == (live.cause, live.evidence)
    return live


@pytest.mark.parametrize("part", ["data", "forward", "backward", "optimizer", "other"])
def test_a_slowdown_names_the_part_that_grew_and_not_a_pause_that_was_always_there(job, part, tmp_path):
    with watch(job.model, store=True, directory=tmp_path) as monitor:
        for step, x in enumerate(job.loader(120)):
            job.seconds[part] += 20 * (step == 81)
            job.step(monitor, x)
            with monitor.phase("data"):
                job.sleep(2000 * (step % 90 == 10))
    told = slowdown_of(monitor)
    assert (told.cause, told.other_causes) == ("data_loader" if part == "data" else f"slower_{part}", ())


def test_a_slowdown_names_garbage_collection(job, tmp_path, monkeypatch):
    def collecting(phase, info):
        job.sleep(30 * (phase == "stop" and slow))

    slow = False
    monkeypatch.setattr(pauses, "time", type("Clock", (), {"monotonic": lambda: job.now}))
    gc.callbacks.append(collecting)
    try:
        with watch(job.model, store=True, directory=tmp_path) as monitor:
            for step, x in enumerate(job.loader(120)):
                slow = step > 80
                gc.collect(0)
                slow = False
                job.step(monitor, x)
    finally:
        gc.callbacks.remove(collecting)
    told = slowdown_of(monitor)
    assert (told.cause, told.other_causes) == ("garbage_collection", ("slower_other",))


@pytest.mark.parametrize("limit", [100, 3])
def test_a_slowdown_gives_the_recompilations_and_tells_of_the_limit(
    job, limit, tmp_path, monkeypatch, caplog
):
    counting_backend()
    monkeypatch.setattr(pauses, "time", type("Clock", (), {"monotonic": lambda: job.now}))

    def backend(graph, _):
        job.sleep(50)
        return lambda *inputs: job.sleep(-20) or graph(*inputs)  # compiled code is that much faster

    job.seconds["forward"], compiled = 22, torch.compile(job.model, backend=backend, dynamic=False)
    with (
        torch._dynamo.config.patch(recompile_limit=limit),
        watch(job.model, store=True, directory=tmp_path) as monitor,
    ):
        for step in range(98):
            job.step(monitor, torch.randn(max(step, 64), 8), compiled)
    told, times = slowdown_of(monitor), min(limit - 1, 32)
    assert told.cause == "recompiling"
    evidence = " ".join(told.evidence)
    assert f"compiled again {times} times" in evidence
    assert "Its last reason: tensor 'x' size mismatch at index 0" in evidence
    said = [
        one.message
        for one in caplog.records
        if one.name == "gradlens_otel" and one.levelno == logging.WARNING
    ]
    for text in (evidence, monitor.timing().advice, " ".join(said)):
        assert ("falls back to eager mode" in text) == (limit == 3)


def test_compare_says_what_changed_and_is_a_check(job, tmp_path):
    weights = {name: one.clone() for name, one in job.model.state_dict().items()}
    for name, steps, seconds in (("a", 40, {}), ("b", 40, {"backward": 4 + 31 / 4}), ("short", 5, {})):
        job.model.load_state_dict(weights)
        torch.manual_seed(0)
        stored(job, tmp_path, name, steps, **seconds)
    a, b = tmp_path / "a", tmp_path / "b"
    found = json.loads(command("compare", a, b, "--json").output)
    assert (found["parts"]["backward"], found["parts"]["data"], found["parting"]) == (
        [4, 11.75],
        [1, 1],
        None,
    )
    assert found["slowdown"]["percent"] == pytest.approx(25)
    assert "B's steps take 25.0% more time than A's" in command("compare", a, b).output
    limits = [
        (a, b, "10"),
        (a, b, "10%"),
        (a, b, "30"),
        (b, a, "10"),
        (a, a, "0"),
        (a, b, "nan"),
        (a, b, "-1"),
    ]
    assert [command("compare", *pair, f"--max-slowdown={limit}").exit_code for *pair, limit in limits] == [
        1,
        1,
        0,
        0,
        0,
        2,
        2,
    ]
    short = command("compare", a, tmp_path / "short", "--max-slowdown", 10)
    assert (short.exit_code, "fewer than 10 timed steps" in short.output) == (2, True)
    missing = command("compare", a, tmp_path / "none")
    assert (missing.exit_code, "there is no such run" in missing.output) == (2, True)


def test_a_busy_spell_of_the_host_seldom_fails_the_check():
    a, busy = np.random.default_rng(0).lognormal(0, 0.3, (2, 200, 400))
    busy[:, 100:160] *= 2  # so these runs do take 15% longer
    assert sum(pace_of(*pair).exceeds(10) for pair in zip(a, busy, strict=True)) <= 200 / 20


def test_a_slower_run_fails_the_check_though_the_host_was_busy_in_the_other():
    a, b = np.random.default_rng(0).lognormal(0, 0.05, (2, 400))
    a[100:200] *= 1.35
    pace = pace_of(a, 1.25 * b)
    assert pace.least < 10
    assert pace.exceeds(10)


def test_noise_and_one_pause_fail_no_check_and_a_loaders_bursts_do():
    rng = np.random.default_rng(0)
    for _ in range(20):
        a, repeat, *bursts = rng.lognormal(0, 0.3, (5, 400))
        repeat[200] = 1000
        assert not pace_of(a, repeat).exceeds(10)
        for steps, apart in zip(bursts, (8, 40, 80), strict=True):
            steps[apart - 1 :: apart] += 0.4 * apart
            assert pace_of(a, steps).exceeds(10)
