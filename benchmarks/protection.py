"""Whether protection saves a ruined run, and leaves a healthy one alone. Parts of `python -m benchmarks.early`."""

import os
from collections import Counter
from unittest import mock

import numpy as np

from benchmarks.detection import healthy
from benchmarks.detection.kinds import TRAININGS, outcomes
from benchmarks.early import MODELS, train
from gradlens_otel.protection.outliers import STREAK, Outliers, Ruling
from gradlens_otel.protection.rollback import Rollback

GENERATED_STEPS = 20_000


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


def untouched(seeds):
    """Each real kind of training runs with and without protection. A generated run has figures, and no weights."""
    print('| Training | Same bits under protect="rollback" | Actions |\n|---|---|---|')
    same = []
    for name in TRAININGS:
        (bare,) = outcomes(name, seeds[:1], healthy=True)
        with mock.patch.dict(os.environ, GRADLENS_PROTECT="rollback"):
            (kept,) = outcomes(name, seeds[:1], healthy=True)
        same.append(bool(bare.trial.digest) and bare.trial.digest == kept.trial.digest)
        print(f"| `{name}` | {same[-1]} | {kept.actions} |", flush=True)
    for name in healthy.KINDS:
        runs = (healthy.generate(name, GENERATED_STEPS, seed) for seed in seeds)
        actions = sum(map(actions_on, runs), Counter())
        same.append(not actions)
        print(f"| generated: {name} | {same[-1]} | {dict(actions) or 0} |", flush=True)
    print(f"{sum(same)} of {len(same)} kinds were left alone.")
    return all(same)


def actions_on(samples):
    """What protection's own rules do with a run's figures."""
    outliers, rollback, actions = Outliers(), Rollback(None, {}), Counter()
    for sample in samples:
        ruling = Ruling(sample.gradient_norm**2, *outliers.bounds(False), outliers.streak >= STREAK, 0, 0, 0)
        outliers.note(ruling)
        done = [ruling.action()]
        if not rollback.given_up:
            vote = rollback.judge(sample, ruling.skips, outliers.streak == STREAK)
            done.append(rollback.act(sample.step, vote, take=lambda _: object(), restore=lambda _: True))
        actions.update(one.kind for one in done if one)
    return actions
