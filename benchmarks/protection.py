"""Whether protection saves a ruined run. It is a part of `python -m benchmarks.early`."""

import numpy as np

from benchmarks.early import MODELS, train


def protection(seeds):
    def poisoned(factor):
        return {"loss_of": lambda step, loss, _: loss * factor if step in (150, 190, 230) else loss}

    faults = {
        "NaN batches": ("skip", poisoned(np.nan)),
        "huge batches": ("skip", poisoned(-1e30)),
        "a rate spike": ("rollback", {"rate": lambda step: 1.5 if 200 <= step < 203 else 5e-3}),
    }
    print("| Model | Seed | Fault | Clean | Unprotected | Protected | Pages |\n|---|---|---|---|---|---|---|")
    saved = []
    for (name, build), seed in zip(MODELS.items(), seeds, strict=False):
        usual = {"build": build, "seed": seed, "steps": 400, "rate": lambda step: 5e-3}
        clean = train(**usual).losses[-40:].mean()
        for fault, (protect, harm) in faults.items():
            bare, kept = train(**usual | harm), train(**usual | harm, protect=protect)
            ends = [run.losses[-40:].mean() for run in (bare, kept)]
            pages = sum(one.severity == "critical" for one in kept.incidents)
            saved += [] if ends[0] <= 1.05 * clean else [ends[1] <= 1.05 * clean and not pages]
            print(
                f"| {name} | {seed} | {fault} | {clean:.3f} | {ends[0]:.3f} | {ends[1]:.3f} | {pages} |",
                flush=True,
            )
    print(f"{sum(saved)} of {len(saved)} ruined runs were saved, with no page.")
    return sum(saved) >= 0.9 * len(saved) > 0
