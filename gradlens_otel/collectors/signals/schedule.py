"""Decides on which steps the costlier figures are taken."""

import math

FIRST_STEPS = 10  # each of these is sampled
BUDGET = 0.002  # share of the training time
LONGEST_GAP = 200  # steps; it outranks the budget, so that a fault is seen within 500
SHORTEST_DEVICE_GAP = 100  # the host's clock does not see what a sample costs on a device
AGREED_GAP = 100  # steps


def next_agreed(steps: int, every: int | None) -> int:
    """The first count after `steps` at which all ranks sample. Their clocks and budgets differ, so none has a say."""
    if every is None and steps < 64:
        return steps + 1 if steps + 1 < FIRST_STEPS else 1 << steps.bit_length()
    gap = every or AGREED_GAP
    return (steps // gap + 1) * gap


class Schedule:
    """Counts steps to the next round of sampling, from what the last one cost."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        self.steps = 0
        self._round_began = 0
        self._cost_before = 0.0
        self._seconds = 0.0  # of training, since the round began

    def leaves(self, steps: int) -> bool:
        """Whether a round that begins now has that many steps to itself."""
        return (self.every or (self.steps // 2 if self.steps >= FIRST_STEPS else 1)) >= steps

    def is_due(self, step_seconds: float | None, cost: float, on_device: bool) -> bool:
        """Call once after each step. `cost` is all the time that sampling has taken so far."""
        self.steps += 1
        self._seconds += step_seconds or 0.0
        gap = self.steps - self._round_began
        if self.every is not None:
            due = gap >= self.every
        else:
            paid_for = cost - self._cost_before <= BUDGET * self._seconds
            # The gaps double at first, when figures change fastest.
            longest = 1 if self.steps < FIRST_STEPS else min(LONGEST_GAP, math.ceil(self.steps / 2))
            due = gap >= longest or (paid_for and (gap >= SHORTEST_DEVICE_GAP or not on_device))
        if due:
            self._round_began, self._cost_before, self._seconds = self.steps, cost, 0.0
        return due
