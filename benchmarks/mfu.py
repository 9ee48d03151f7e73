"""What the automatic FLOP count costs, and whether it agrees with the profiler: python -m benchmarks.mfu"""

import time

import torch.nn.functional as F

import gradlens_otel as gl
from benchmarks.workloads import USUAL, WORKLOADS
from gradlens_otel import catalog
from gradlens_otel.collectors.signals.flops import FIRST_COUNTS

SECONDS = 20


def main():
    print("| workload | step | one count | share of the time, after the first counts | count / profile |")
    print("|---|--:|--:|--:|--:|")
    for name in USUAL:
        model, x, y = WORKLOADS[name]()
        ends, costs = [], []
        with gl.watch(model, serve=False, store=False) as monitor:
            session = monitor._session
            while len(ends) <= 2 * FIRST_COUNTS or ends[-1] - ends[0] < SECONDS:
                loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
                loss.backward()
                model.zero_grad()
                monitor.log(loss, samples=len(x))
                ends.append(time.perf_counter())
                costs.append(session.health.guard("mfu").seconds)
            speed = session.worker.snapshot().series[catalog.MODEL_FLOPS][()]
        step = (ends[-1] - ends[0]) / (len(ends) - 1)
        share = (costs[-1] - costs[FIRST_COUNTS]) / (ends[-1] - ends[FIRST_COUNTS])
        ratio = speed * step / gl.profile(model, x).training_flops
        count = costs[2] - costs[1]
        print(f"| {name} | {step * 1e3:.1f} ms | {count * 1e3:.2f} ms | {share:.2%} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
