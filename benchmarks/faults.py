"""Plants real faults in real small models, and tabulates what the monitor found.

GRADLENS_GRADIENTS_EVERY=10 tries that setting, on all but the faults that are for protection.

python -m benchmarks.faults [--seeds 3] [--fault NAME]... [--model NAME]... [--verbose]
"""

import argparse
import logging
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

import gradlens_otel as gl
from gradlens_otel.demo.faults import FAULTS, STALL_AFTER
from gradlens_otel.demo.training import MODELS

FAULT_STEP = 300
PATIENCE = 500  # steps after the fault
LEAK_PATIENCE = 4000  # memory is read by the clock, however quick the steps


def trial(name: str, model: str, seed: int) -> tuple[int, list[gl.Incident]]:
    """The step of the fault, and the incidents above info, up to 30 steps after the first."""
    fault = FAULTS[name]
    training, at = fault.training(model, seed), 1 if fault.from_the_start else FAULT_STEP
    end = at + (LEAK_PATIENCE if name == "memory_leak" else PATIENCE)
    stall_after = STALL_AFTER if name == "hung_loader" else None
    with gl.watch(
        training.model,
        serve=False,
        store=False,
        stall_after=stall_after,
        protect=fault.protect,
        gradients_every=fault.protect and 1,
    ) as monitor:
        for step, batch in enumerate(monitor.track(fault.batches(training, end, at)), 1):
            monitor.log(training.step(batch), samples=len(batch.targets))
            found = [incident for incident in monitor.incidents() if incident.severity != "info"]
            if found and step >= max(at, found[0].detected_step) + 30:
                break
    return at, found


def set_up() -> None:
    torch.set_num_threads(1)
    logging.getLogger("gradlens_otel").setLevel(logging.CRITICAL)


def trial_alone(name: str, model: str, seed: int) -> tuple[int, list[gl.Incident]]:
    """In a new process, since a leak would first fill the heap that the last one left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up) as pool:
        return pool.submit(trial, name, model, seed).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--fault", action="append", choices=FAULTS)
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    set_up()
    print(
        "| fault | right | kind found | layer named | steps to detection | other incidents |\n|---|---|---|---|---|---|"
    )
    wrong = 0
    for name in options.fault or FAULTS:
        fault = FAULTS[name]
        models = [m for m in options.model or MODELS if not (fault.sigmoid and m == "transformer")]
        models = [m for m in models if name != "attention_growth" or m == "transformer"]
        kinds, layers, others, delays, right = Counter(), Counter(), Counter(), [], 0
        for model in models:
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                at, found = (trial_alone if name == "memory_leak" else trial)(name, model, seed)
                if options.verbose:
                    print(name, model, seed, *found, sep="\n    ", file=sys.stderr)
                fair = [one for one in found if one.kind in fault.kinds and one.detected_step >= at - 1]
                right += bool(fair) if fault.kinds else not found
                others.update(one.kind for one in found if one not in fair[:1])
                for first in fair[:1]:
                    kinds[first.kind] += 1
                    layers[first.layer or "none"] += 1
                    delays.append(max(0, first.detected_step - at))
        runs = len(models) * options.seeds
        wrong += runs - right
        span = f"{min(delays)} to {max(delays)}" if delays else ""
        cells = (name, f"{right} of {runs}", _listed(kinds), _listed(layers), span, _listed(others))
        print("| " + " | ".join(cells) + " |", flush=True)
    return int(wrong > 0)


def _listed(counts: Counter) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.most_common())


if __name__ == "__main__":
    sys.exit(main())
