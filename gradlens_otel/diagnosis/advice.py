"""What to do about a bottleneck, as far as the run shows."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gradlens_otel.catalog.parts import CHECKPOINT, COMPILE, DATA, EVAL, GC, OTHER, RANKS, STEP_PARTS
from gradlens_otel.diagnosis.causes import CAUSES
from gradlens_otel.records import TimeFacts

_MUCH_PADDING = 0.25
_ODD_WAIT = 0.5  # of this rank's. One that waits less than that is the one that is waited for

_TAKES = {
    DATA: "The wait for data",
    COMPILE: "Compiling",
    GC: "Garbage collection",
    RANKS: "The wait for other ranks",
    EVAL: "Evaluation",
    CHECKPOINT: "Saving checkpoints",
    OTHER: "The loop's own code, outside forward, backward and the optimizer,",
}
_REMEDIES = {
    GC: CAUSES["garbage_collection"].remedy,
    EVAL: "Evaluate less often, or on fewer batches.",
    CHECKPOINT: "Save less often or to a faster disk, or in the background, as torch's async_save does.",
    OTHER: "Look at logging, metrics, copies to the device, and passes without gradients, such as a teacher's. "
    'If it is an evaluation, run it in eval mode and under no_grad, or in monitor.phase("eval").',
}


class Use(NamedTuple):
    """One rank's time."""

    seconds: Mapping[str, float]
    facts: TimeFacts


def advice_on(part: str, use: Use, total: float, peers: Mapping[int, Use]) -> Iterator[str]:
    yield f"{_TAKES[part]} takes {min(1, use.seconds[part] / total):.0%} of the time."
    if part == DATA:
        yield from _on_loader(use.facts, use.seconds[DATA])
    elif part == RANKS:
        yield _on_ranks(use, peers)
    elif part == COMPILE:
        if use.facts.recompile_count:
            yield f"{use.facts.recompiles} {CAUSES['recompiling'].remedy}"
    else:
        yield _REMEDIES[part]


def further_advice(bottleneck: str | None, use: Use) -> Iterator[str]:
    """On what may be lost inside the other parts."""
    facts = use.facts
    if DATA not in use.seconds and not facts.rolls_out:
        yield (
            "No DataLoader was seen, so the making of batches is in other, or in forward if it comes between the "
            'model and backward. monitor.phase("data") times it apart.'
        )
    if facts.gave_up and bottleneck != COMPILE:
        yield f"{facts.recompiles} {CAUSES['recompiling'].remedy}"
    if facts.positions and (share := facts.padding / facts.positions) >= _MUCH_PADDING:
        yield f"{share:.0%} of the positions in the batches are padding. Group sequences by length, or pack them."


def _on_loader(facts: TimeFacts, seconds: float) -> Iterator[str]:
    workers, cores = facts.workers, f"{facts.cores:.3g} core{'s' * (facts.cores != 1)}"
    if workers < 0:
        yield "Make the batches ahead of time, in other processes."
        return
    if facts.epoch_start > seconds / 2:
        yield f"Of that wait, {facts.epoch_start / seconds:.0%} is for the DataLoader's start at each epoch."
        if workers and not facts.persistent:
            yield "Set persistent_workers=True, so that its workers start only once."
        else:
            yield "Look at what the dataset and the sampler do before the first batch, or join several epochs into one."
    elif not workers:
        yield f"The DataLoader has no workers, so the loop makes each batch. Set num_workers: this rank has {cores}."
    elif workers >= facts.cores:
        yield f"The DataLoader has {workers} worker{'s' * (workers > 1)}, and this rank has only {cores}."
        yield "If they are busy, ask for more CPUs or make each sample cheaper. If they wait for storage, add workers."
    else:
        yield f"The DataLoader has {workers} worker{'s' * (workers > 1)}, and this rank has {cores}. Raise num_workers."
    if facts.on_gpu and not facts.pinned:
        yield "With pin_memory=True and non_blocking copies, a batch also reaches the GPU while that works."


def _on_ranks(use: Use, peers: Mapping[int, Use]) -> str:
    def per_step(one: Use, part: str) -> float:
        return one.seconds.get(part, 0.0) / one.facts.steps

    if not (timed := {rank: one for rank, one in peers.items() if one.facts.steps and RANKS in one.seconds}):
        return "`gradlens-otel timing` on the stored run compares the ranks."
    rank, slow = min(timed.items(), key=lambda item: per_step(item[1], RANKS))
    if per_step(slow, RANKS) > _ODD_WAIT * per_step(use, RANKS):
        return "No rank stands out, so look at the network, or exchange less often by accumulating gradients."
    # This rank's wait hides an excess in the part that holds the wait, which is backward as a rule.
    excess = {part: per_step(slow, part) - per_step(use, part) for part in STEP_PARTS}
    part = max(excess, key=excess.__getitem__)
    where = f", which spends more time in {part}" if excess[part] > _ODD_WAIT * per_step(use, RANKS) else ""
    return f"It waits for rank {rank}{where}. See `gradlens-otel timing RUN_DIR --rank {rank}`."
