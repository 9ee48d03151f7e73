"""slowdown: steps have become slower, and stayed so."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import ClassVar

from gradlens_otel.catalog.parts import COMPILE, DATA, GC, RANKS, STEP_PARTS
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.step_parts import StepParts
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Clues, Detector, Finding, Reasons, times
from gradlens_otel.records import Recompiles, Sample

_BLOCKS = 25
_LENGTHS = (1, 2, 4, 8, 16)  # of stretches, in blocks
_SPREADS = 10  # times the past stretches' range, over their number, is added to the bar
_SLOW_STRETCHES, _CALM_STRETCHES = 5, 2  # in a row, to begin and to end
_LEAST_STRETCHES, _LEAST_BLOCKS = 4, 3  # that make a past
_MOSTLY, _PARTLY = 0.5, 0.25  # of a step's growth

_GROWN = {  # each part's cause, and its name in a sentence
    COMPILE: ("recompiling", "Compiling"),
    GC: ("garbage_collection", "Garbage collection"),
    RANKS: ("slower_rank", "The wait for other ranks"),
    DATA: ("data_loader", "The wait for data"),
    "forward": ("slower_forward", "The forward pass"),
    "backward": ("slower_backward", "The backward pass"),
    "optimizer": ("slower_optimizer", "The optimizer's step"),
    "other": ("slower_other", "The rest of the loop"),
}


def _mean(seconds: list[float]) -> float:
    return sum(seconds) / len(seconds)


class _Stretches:
    """The mean time of a step, over stretches of one length."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.past: deque[float] = deque(maxlen=_BLOCKS)
        self.slow: list[float] = []  # the latest ones, which are not yet part of the past
        self.onset = 0
        self._means: list[float] = []

    def add(self, mean: float, start: int) -> float | None:
        """Takes a block. Gives the stretch's mean if that ends one."""
        if not self._means and not self.slow:
            self.onset = start
        self._means.append(mean)
        if len(self._means) < self.blocks:
            return None
        means, self._means = self._means, []
        return _mean(means)

    def interrupt(self) -> None:
        self._means, self.slow = [], []

    def bar(self, factor: float) -> float:
        """It allows for the evaluations and hiccups that the run has always had, and more while few are known."""
        if len(self.past) < _LEAST_STRETCHES:
            return math.inf
        past = sorted(self.past)[:-1]  # the worst may be the warm-up, or a lone pause
        return factor * past[-1] + (past[-1] - past[0]) * _SPREADS / len(past)


@dataclass
class Slowdown(Detector):
    """Healthy runs have lone 2x and 10x steps, so this holds a block's fast steps against usual medians.

    A loader's workers deliver in bursts, and a host runs ahead of its GPU. Then only some steps grow, so
    means are judged too, over stretches of several lengths, and must be high in several in a row.
    """

    factor: float = 1.25
    steps: int = 16  # in a block; it takes two slow blocks
    lost_seconds: float = 5.0  # a busy host slows a few thousand tiny steps at no cost worth a look
    settle: int = 2000  # steps after which the slower pace is the usual one
    waits_for = ("step_seconds",)

    def __post_init__(self) -> None:
        self._block: list[float] = []
        self._of_block: list[dict[str, float]] = []
        self._parts = StepParts()
        self._medians: deque[float] = deque(maxlen=_BLOCKS)
        self._start = self._onset = self._slow = 0
        self._lost = 0.0
        self._stretches = [_Stretches(blocks) for blocks in _LENGTHS]
        self._bursts: _Stretches | None = None  # those that the finding rests on
        self._calm = 0

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        seconds = sample.step_seconds
        if sample.recompiles is not None:
            self._parts.add_recompiles(sample.step, sample.recompiles)
        if seconds is not None and 0 < seconds < math.inf:
            if not self._block:
                self._start = sample.step
            self._block.append(seconds)
            self._of_block.append(sample.parts)
            if len(self._block) >= self.steps:
                if self._slow < _BLOCKS:  # more would only push out the blocks from before
                    self._parts.add(self._start, self._of_block)
                self._of_block.clear()
                if self._bursts is None:
                    self._judge(sorted(self._block), sample.step)
                self._judge_means(_mean(self._block), sample.step)
                self._block.clear()
        return self._finding

    def _judge(self, block: list[float], step: int) -> None:
        middle, medians = block[len(block) // 2], sorted(self._medians)
        usual = medians[len(medians) // 2] if len(medians) >= _LEAST_BLOCKS else math.inf
        if self._finding is None:
            slow = block[len(block) // 4] > self.factor * usual
        else:
            slow = middle > (1 + self.factor) / 2 * usual
        settled = self._finding is not None and self._slow * self.steps >= self.settle
        if settled:
            self._start_again()
        if settled or not slow:
            self._medians.append(middle)
            self._finding, self._slow, self._lost = None, 0, 0.0
            return
        if not self._slow:
            self._onset = self._start
        self._slow += 1
        self._lost += (middle - usual) * len(block)
        if self._finding is None and self._slow >= 2 and self._lost >= self.lost_seconds:
            self._open(self._onset, middle, usual, "")
        if self._finding is not None:
            self._finding.worsen(middle, step)

    def _judge_means(self, block: float, step: int) -> None:
        for stretches in self._stretches:
            if self._finding is not None and stretches is not self._bursts:
                stretches.interrupt()
            elif (mean := stretches.add(block, self._start)) is None:
                pass
            elif self._finding is not None:
                self._finding.worsen(mean, step)
                self._follow(stretches, mean)
                return
            elif mean > stretches.bar(self.factor):
                self._note_slow(stretches, mean, step)
            else:
                stretches.past.extend([*stretches.slow, mean])
                stretches.slow = []

    def _note_slow(self, stretches: _Stretches, mean: float, step: int) -> None:
        stretches.slow.append(mean)
        steps, usual = len(stretches.slow) * stretches.blocks * self.steps, median(stretches.past)
        # The least of them, so that one long pause does not pay for the others.
        lost = (min(stretches.slow) - usual) * steps
        if len(stretches.slow) >= _SLOW_STRETCHES and lost >= self.lost_seconds:
            self._bursts, self._calm = stretches, 0
            self._open(stretches.onset, _mean(stretches.slow), usual, " on average").worsen(mean, step)
        elif len(stretches.slow) >= _SLOW_STRETCHES and steps >= self.settle:
            stretches.past.extend(stretches.slow)
            stretches.slow = []

    def _follow(self, stretches: _Stretches, mean: float) -> None:
        stretches.slow.append(mean)
        self._calm = 0 if mean > stretches.bar((1 + self.factor) / 2) else self._calm + 1
        settled = len(stretches.slow) * stretches.blocks * self.steps >= self.settle
        if settled:
            self._start_again()
        if settled or self._calm >= _CALM_STRETCHES:
            self._finding, self._bursts, self._slow, self._lost, stretches.slow = None, None, 0, 0.0, []

    def _open(self, onset: int, seconds: float, usual: float, how: str) -> Finding:
        message = (
            f"Steps take {times(seconds, usual)} as long{how} since step {onset:,}: "
            f"{seconds:.3g} s in place of {usual:.3g} s."
        )
        recompiles = self._parts.recompiles(since=onset - self.steps)
        clues = Clues(
            parts=self._parts.changes(onset, bool(how)), pace=[usual, seconds], recompiles=recompiles
        )
        self._finding = Finding("warning", onset, message, clues=clues)
        return self._finding

    def _start_again(self) -> None:
        self._medians.clear()
        self._stretches = [_Stretches(blocks) for blocks in _LENGTHS]

    causes: ClassVar = {
        "recompiling": Cause(
            "torch.compile keeps compiling the model again, or has given up on it.",
            "Pad inputs to a few sizes or pass dynamic=True, and keep numbers that change in tensors. "
            "TORCH_LOGS=recompiles shows every reason.",
        ),
        "garbage_collection": Cause(
            "Python's garbage collection has become slow, as it does when the program holds many objects.",
            "Call gc.freeze() once the data is loaded, keep large lists in arrays, or collect less often.",
        ),
        "slower_rank": Cause(
            "This rank waits longer for the others: one of them, or the network, has become slower.",
            "`gradlens-otel timing RUN_DIR` compares the ranks.",
        ),
        "slower_forward": Cause(
            "The forward pass has become slower.",
            "Check whether the inputs have grown, and whether the device is throttled or shared.",
        ),
        "slower_backward": Cause(
            "The backward pass has become slower.",
            "Check for larger inputs or unfrozen layers, and whether the device is throttled or shared.",
        ),
        "slower_optimizer": Cause(
            "The optimizer's step has become slower.",
            "Check whether parameters were added, or whether its state is being swapped out of memory.",
        ),
        "slower_other": Cause(
            "The loop's own code has become slower, outside forward, backward and the optimizer.",
            "Look at logging, metrics, lists that grow, and batches that come from no DataLoader.",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        """What lies inside the parts comes first, since it says why one of them grew."""
        parts, (usual, now) = evidence.facts.get("parts") or {}, evidence.facts.get("pace") or (0, 0)
        if wait := evidence.facts.get("data_wait"):  # all that format 1 stored
            parts, usual, now = {DATA: wait}, evidence.usual("step_seconds") or 0, evidence.incident.peak or 0
        shares = {
            part: (after - before) / (now - usual) for part, (before, after) in parts.items() if now > usual
        }
        recompiles = Recompiles(*evidence.facts.get("recompiles", ()))
        inner = [part for part in (COMPILE, GC, RANKS) if shares.get(part, 0) > _MOSTLY]
        outer = [part for part in STEP_PARTS if shares.get(part, 0) > _PARTLY]
        for part in inner:
            yield _growth(part, *parts[part])
        if COMPILE in inner or recompiles.gave_up:
            yield "recompiling", str(recompiles)
        for part in sorted(outer, key=shares.__getitem__, reverse=True):
            yield _growth(part, *parts[part])


def _growth(part: str, before: float, after: float) -> tuple[str, str]:
    cause, name = _GROWN[part]
    return cause, f"{name} grew from {before:.3g} s to {after:.3g} s a step."
