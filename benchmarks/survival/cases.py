"""Which script meets which fault, and where."""

import random
from dataclasses import dataclass

from benchmarks.survival.scripts.faults import SAVE_EVERY, STEPS

SCRIPTS = {
    "plain": "with_a_loop.py",
    "trainer": "with_trainer.py",
    "lightning": "with_lightning.py",
    "ranks": "with_two_ranks.py",
}
FAULTS = ("kill", "error", "hang", "torn", "nan")
KILLS = ("kill", "torn")


@dataclass(frozen=True)
class Case:
    script: str
    fault: str = "none"
    step: int = 0
    rank: int = 0


def draw(seed, runs):
    """Every 20 cases in a row hold each pair once. A fault comes after the first save and before the last."""
    chance, cases = random.Random(seed), []
    for index in range(runs):
        script, fault = list(SCRIPTS)[index % len(SCRIPTS)], FAULTS[index % len(FAULTS)]
        if fault == "torn":  # on rank 0, since no other saves
            cases.append(Case(script, fault, chance.randrange(2 * SAVE_EVERY, STEPS, SAVE_EVERY)))
        else:
            step = chance.randint(SAVE_EVERY + 1, STEPS - SAVE_EVERY)
            cases.append(Case(script, fault, step, chance.randrange(2 if script == "ranks" else 1)))
    return cases
