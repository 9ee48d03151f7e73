"""Real gloo ranks on loopback."""

import contextlib
import os
import subprocess
import sys

from tests.support.endings import Endings
from tests.support.tools import ROOT
from tests.support.web import free_port

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def start_ranks(count, arguments, logs, each=lambda rank: {}):
    """Start `python ARGUMENTS` once for each rank, with its output in `logs`/RANK.log."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    processes = []
    for rank in range(count):
        environ = os.environ | ENVIRONMENT | shared | {"RANK": str(rank)} | each(rank)
        with (logs / f"{rank}.log").open("w") as log:
            processes.append(
                subprocess.Popen([sys.executable, *arguments], env=environ, stdout=log, stderr=log, cwd=logs)
            )
    return processes


def end(processes):
    for process in processes:
        process.kill()
        process.wait()


def torchrun(count, *options):
    port = f"--master-port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", port, *options]


def run_program(command, directory, stdin="", **environ):
    """Run a monitored program to its end. Gives its result, and the last metrics of each monitor, by rank."""
    with contextlib.closing(Endings()) as endings:
        environ = os.environ | ENVIRONMENT | endings.environment | {"GRADLENS_PORT": "0"} | environ
        options = {"input": stdin, "capture_output": True, "text": True, "timeout": 240}
        return subprocess.run(
            list(map(str, command)), env=environ, cwd=directory, **options
        ), endings.metrics()
