"""Runs the job under a monitor, and gives what that found beside the truth."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gradlens_otel as gl

JOB = str(Path(__file__).with_name("job.py"))
_OF_TRACEML = {
    "data": "input_wait",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "optimizer",
    "other": "residual",
}


def _run(command, folder, **environ):
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environ,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])


def _truth(folder):
    """Rank 0's. It waits for a slower rank at the end of backward."""
    own, *others = (json.loads(file.read_text()) for file in sorted(folder.glob("took-*.json")))
    wait = max([0, *(sum(other.values()) - sum(own.values()) for other in others)])
    return own | {"backward": own["backward"] + wait} | ({"ranks": wait} if others else {})


def ours(framework, plan):
    """Rank 0's seconds in a step by part, the true ones, and the likeliest cause of the first slowdown."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] * (framework == "ranks")
    command = [
        sys.executable,
        "-m",
        "gradlens_otel",
        "run",
        "--",
        sys.executable,
        *launcher,
        JOB,
        framework,
        json.dumps(plan),
    ]
    with tempfile.TemporaryDirectory() as name:
        _run(command, folder := Path(name), GRADLENS_RUN="job", GRADLENS_SERVE="0", GLOO_SOCKET_IFNAME="lo")
        timing = (run := gl.open_run(folder / "gradlens-runs" / "job")).timing()
        causes = [one.cause for one in run.explain() if one.incident.kind == "slowdown"]
        return (
            {part: spent / timing.steps for part, spent in timing.seconds.items()},
            _truth(folder),
            next(iter(causes), None),
        )


def traceml(framework, plan):
    """The same from TraceML's summary, with its verdict in the place of a cause."""
    ranks = ["--nproc-per-node=2"] * (framework == "ranks")
    start = "from traceml_ai.launcher.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        start,
        "run",
        JOB,
        *ranks,
        "--args",
        framework,
        json.dumps(plan | {"traceml": True}),
    ]
    with tempfile.TemporaryDirectory() as name:
        _run(command, folder := Path(name), GLOO_SOCKET_IFNAME="lo")
        summary = json.loads(next(folder.rglob("final_summary.json")).read_text())
        metrics = summary["step_time"]["groups"]["rows"]["0"]["metrics"]
        found = {
            part: metrics[f"{name}_ms"] / 1000
            for part, name in _OF_TRACEML.items()
            if metrics.get(f"{name}_ms") is not None
        }
        return found, _truth(folder), summary["primary_diagnosis"]["kind"]
