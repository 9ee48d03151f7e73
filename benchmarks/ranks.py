"""A simulated job of many ranks: its series, the exchange's cost to rank 0, and the rules' time in Prometheus.

python -m benchmarks.ranks [--ranks 1024] [--hours 6] [--tensor 8] [--pipeline 8]

Two real ranks give the series, and rank 1's are repeated for the rest. The exchange runs through a real store.
So does that of a mesh, in which the ranks that tensor and pipeline parallelism leave over are data-parallel.
Prometheus starts with `--hours` of history for the series that the rules look back over.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch.distributed as dist

from benchmarks.mesh import simulate
from gradlens_otel.distributed.tree import Node
from tests.support.ranks import end, start_ranks
from tests.support.stack import Stack
from tests.support.tools import tool, wait_for
from tests.support.web import Scrape, answers, free_port, scrape

TENSORS = 300  # about as many as a model of 7 billion parameters has
SCRAPE_SECONDS = 15
LOOKED_BACK_OVER = ("gradlens_run_state", "gradlens_heartbeat_", "gradlens_run_start_", "gradlens_run_info")


def exchange_seconds(size, rounds=30):
    """Rank 0's CPU time for a step, with one step in each turn, which is the dearest case."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    nodes = [Node(dist.TCPStore("127.0.0.1", server.port), "job", 0, size)]
    nodes += [Node(server, "job", index, size) for index in range(1, size)]
    own = everyone = summed = 0.0
    for step in range(rounds):
        began = time.process_time() - time.thread_time()
        for node in reversed(nodes):
            own -= time.thread_time() * (node is nodes[0])
            node.add((step, 0), {"gradient": np.ones(TENSORS)}, 0.0)
            totals = node.exchange(0.0)
            own += time.thread_time() * (node is nodes[0])
        summed += sum(total["gradient"][0] == size for total in totals.values())
        everyone += time.process_time() - time.thread_time() - began
    assert summed == rounds
    return own / rounds, everyone / rounds


def real_scrapes(folder):
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    ranks = start_ranks(
        2, ["-m", "tests.e2e.rank"], folder, lambda r: {"GRADLENS_PORT": urls[r].split(":")[2]}
    )
    try:
        wait_for(
            lambda: all(
                answers(f"{u}/healthz") and scrape(u).value("gradlens_steps_total") > 20 for u in urls
            ),
            120,
        )
        return [scrape(url).text for url in urls]
    finally:
        end(ranks)


def body(real, rank, size, now):
    lines = real[min(rank, 1)].replace('rank="1"', f'rank="{rank}"').splitlines()
    fresh = {"gradlens_heartbeat_timestamp_seconds": now, "gradlens_world_size": size}
    for line in (line for line in lines if not line.startswith("#")):
        series, value = line.rsplit(" ", 1)
        yield series, fresh.get(series.split("{")[0], value)


def backfill(folder, version, real, size, hours):
    """In blocks of two hours, as Prometheus writes them."""
    now = int(time.time()) - 60
    for start in range((now - hours * 3600) // 7200 * 7200, now, 7200):
        moments = range(start, min(now, start + 7200), SCRAPE_SECONDS)
        with (folder / "history").open("w") as history:
            for rank in range(size):
                target = f'instance="node{rank}",job="gradlens"'
                kept = [one for one in body(real, rank, size, None) if one[0].startswith(LOOKED_BACK_OVER)]
                for series, value in [
                    *((s.replace("{", f"{{{target},"), v) for s, v in kept),
                    (f"up{{{target}}}", 1),
                ]:
                    history.writelines(f"{series} {value or moment} {moment}\n" for moment in moments)
            history.write("# EOF\n")
        command = [
            "tsdb",
            "create-blocks-from",
            "openmetrics",
            "-q",
            folder / "history",
            folder / "prometheus",
        ]
        subprocess.run([tool(version, "promtool"), *command], check=True, stdout=subprocess.DEVNULL)


def rule_seconds(folder, version, real, size):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(
                "".join(f"{s} {v}\n" for s, v in body(real, int(self.path[1:]), size, time.time())).encode()
            )

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    targets = [
        {
            "targets": [f"127.0.0.1:{server.server_port}"],
            "labels": {"__metrics_path__": f"/{r}", "instance": f"node{r}"},
        }
        for r in range(size)
    ]
    job = {"job_name": "gradlens", "scrape_interval": f"{SCRAPE_SECONDS}s", "scrape_timeout": "10s"}
    with contextlib.closing(
        Stack(folder, version, ports=0, more_jobs=[job | {"static_configs": targets}])
    ) as stack:
        wait_for(lambda: stack.query(f"count(count_over_time(gradlens_step[5m]) >= 3) == {size}"), 300)
        rounds = []
        for _ in range(10):
            time.sleep(2)
            rules = [rule for group in stack.api("rules")["groups"] for rule in group["rules"]]
            assert all(rule["health"] == "ok" for rule in rules)
            rounds.append(sum(rule["evaluationTime"] for rule in rules))
        dearest = max(rules, key=lambda rule: rule["evaluationTime"])
        series = stack.query('count({__name__=~"gradlens_.+"})')[0]["value"][1]
    server.shutdown()
    return int(series), statistics.median(rounds), dearest


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--hours", type=int, default=6)
    parser.add_argument("--tensor", type=int, default=8)
    parser.add_argument("--pipeline", type=int, default=8)
    parser.add_argument("--prometheus", default="prometheus-3")
    options = parser.parse_args()
    for size in sorted({min(size, options.ranks) for size in (2, 16, 128, options.ranks)}):
        own, store = exchange_seconds(size)
        print(
            f"{size} ranks: a turn costs rank 0 {1000 * own:.2f} ms, and the store's thread {1000 * store:.1f} ms"
        )
    shape = (max(1, options.ranks // options.tensor // options.pipeline), options.tensor, options.pipeline)
    mesh = simulate(*shape)
    print(
        f"A mesh of {shape}: {sum(mesh.series)} series of layers, from {sum(map(bool, mesh.series))} ranks, and norms "
        f"within {mesh.error:.0e}. A step sends each rank {mesh.posted_bytes:,} bytes, and costs rank 0 "
        f"{1000 * mesh.own_seconds:.1f} ms and the store's thread {1000 * mesh.store_seconds:.0f} ms",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as directory:
        real = real_scrapes(folder := Path(directory))
        print("Series of rank 0 and of any other:", *(len(Scrape(text).samples) for text in real), flush=True)
        backfill(folder, options.prometheus, real, options.ranks, options.hours)
        series, seconds, dearest = rule_seconds(folder, options.prometheus, real, options.ranks)
    print(f"{options.ranks} ranks: {series:,} series; all rules take {seconds:.2f} s")
    print(f"The dearest is {dearest['name']}, at {dearest['evaluationTime']:.2f} s")


if __name__ == "__main__":
    main()
