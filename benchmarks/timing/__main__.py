"""python -m benchmarks.timing [parts] [causes] [compare] [cost] [--seed 100] [--count 20] [--turns 1] [--traceml]

parts    plants delays of known size in each part, and gives the largest error as a share of a step
causes   plants slowdowns, and counts those whose right cause comes first
compare  counts the runs that fail `compare --max-slowdown 10`: those that are 25% slower, and repeats
cost     the host time that timing adds to a step

With `--turns 60`, the runs of `compare` take short turns, so that a change in the machine's speed hits all alike.
`--traceml` gives the first two to TraceML as well, which must be installed: pip install traceml-ai
"""

import argparse
import random

import torch

from benchmarks.timing import on_device, running, speeds
from gradlens_otel.catalog.parts import STEP_PARTS

FRAMEWORKS = ("plain", "trainer", "lightning", "ranks", "device")
CAUSES = {part: f"slower_{part}" for part in STEP_PARTS}
CAUSES |= {"data": "data_loader", "gc": "garbage_collection", "compile": "recompiling"}


def results(framework, plan, options):
    yield "ours", on_device.ours(plan) if framework == "device" else running.ours(framework, plan)
    if options.traceml and framework != "device":
        yield "TraceML", running.traceml(framework, plan)


def parts(rng, options):
    for framework, loader in [*((one, 0) for one in FRAMEWORKS), ("device", 200)]:
        usual = {part: rng.randint(10, 60) for part in STEP_PARTS}
        plan = {
            "steps": 60,
            "usual": usual | {"data": usual["data"] + loader},
            "lag": 30 * (framework == "ranks"),
        }
        for who, (found, truth, _) in results(framework, plan, options):
            step = sum(truth[part] for part in STEP_PARTS)
            errors = {part: abs(found[part] - true) / step for part, true in truth.items() if part in found}
            worst = max(errors, key=errors.get)
            absent = "".join(f"; {part} is absent" for part in truth.keys() - found.keys())
            shares = f"a step of {1000 * step:.0f} ms, {truth['data'] / step:.0%} of it data"
            print(
                f"{framework:10} {who:8} {shares}: off by at most {errors[worst]:.1%}, in {worst}{absent}",
                flush=True,
            )


def causes(rng, options):
    right = 0
    for number in range(options.count):
        fault = list(CAUSES)[number % len(CAUSES)]
        framework = rng.choice(FRAMEWORKS if fault in STEP_PARTS else FRAMEWORKS[:-1])
        usual, size, at = (
            {part: rng.randint(1, 6) for part in STEP_PARTS},
            rng.randint(30, 120),
            rng.randint(70, 130),
        )
        # On the device, the host's first 18 ms may be hidden.
        plan = {"steps": at + max(100, 8000 // (size - 18 * (framework == "device"))), "usual": usual}
        for who, (_, _, cause) in results(
            framework, plan | {"fault": fault, "size": size, "at": at}, options
        ):
            right += who == "ours" and cause == CAUSES[fault]
            print(f"{framework:10} {who:8} {size:3} ms in {fault:9} {cause}", flush=True)
    print(f"The right cause came first in {right} of {options.count}.")


def compare(_, options):
    failed = speeds.regressions(options.count, options.turns)
    print(
        f"Of {options.count} each, {failed['slower']} slower runs failed the check, and {failed['repeat']} repeats."
    )


def cost(*_):
    for workload in ("one small layer", "mlp"):
        print(
            "{}: timing adds {:.0f} microseconds ({:.0f} to {:.0f})".format(workload, *speeds.cost(workload))
        )


def main():
    measures = {one.__name__: one for one in (parts, causes, compare, cost)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="*", default=list(measures))
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--traceml", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.what) - measures.keys():
        parser.error(f"there is no measure {unknown.pop()!r}")
    torch.set_num_threads(1)
    for name in options.what:
        measures[name](random.Random(options.seed), options)


if __name__ == "__main__":
    main()
