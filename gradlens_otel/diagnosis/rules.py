"""For each kind of incident, the causes that its evidence supports, likeliest first, each with its reason."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from gradlens_otel.diagnosis.evidence import Evidence
from gradlens_otel.history.store.tables import middle

Reasons = Iterator[tuple[str, str]]  # a key of CAUSES, and a sentence, which is empty if others say it


def _rate(evidence: Evidence) -> Reasons:
    if evidence.rate_jump:
        yield "learning_rate", ""


def _ranks(evidence: Evidence) -> Reasons:
    if evidence.odd_ranks:
        yield "bad_batch", "If the same host does it again, suspect its hardware."


def _blow_up(evidence: Evidence) -> Reasons:
    yield from _rate(evidence)
    yield from _left_out(evidence, evidence.incident.layer)
    if (since := evidence.piling_since) is not None:
        yield "gradients_not_cleared", f"Since step {since:,}, each gradient is the one before plus a little."
    elif (
        "zero_grad()" in evidence.incident.message and not evidence.loss_leap
    ):  # the detector sees slower piles
        yield "gradients_not_cleared", ""
    yield from _ranks(evidence)
    if evidence.loss_leap:
        if evidence.weight_jump:
            yield "corrupt_weights", ""
        elif (weights := evidence.changes("weight_norm")) and all(0.8 < one.factor < 1.25 for one in weights):
            yield "data_change", "No layer's weights changed much in size."
    elif evidence.zigzags:
        yield "learning_rate", "Successive gradients point in opposite directions: each step overshoots."
    elif evidence.rate_climb:
        yield "learning_rate", ""
    elif (
        since is None
        and evidence.incident.kind == "exploding_gradients"
        and (moved := evidence.first_to_move)
    ):
        usual, losses = evidence.usual("loss"), evidence.during("loss")
        if (
            len(moved[1]) < moved[2]
            and usual is not None
            and len(losses)
            and losses[0] < usual + 0.2 * abs(usual)
        ):
            norms = evidence.during("grad_norm")
            if not evidence.rose_before and len(norms) and norms.max() < 10 * norms[0]:
                yield "unstable_layer", "The gradient leapt in one step, before the loss had moved."


def _nonfinite(evidence: Evidence) -> Reasons:
    source, layer = evidence.facts.get("origin") or (None, None)
    scaled = len(evidence.between("loss_scale")[1]) > 0
    losses = evidence.during("loss")
    bad_loss = len(losses) > 0 and not np.isfinite(losses[0])
    if source == "input":
        yield "bad_batch", f"The input of {layer} was not finite as it came from outside the model."
        return
    yield from _ranks(evidence)
    yield from _rate(evidence)
    if evidence.rose_before:
        yield from _blow_up(evidence)
    elif source == "weight":
        yield "corrupt_weights", f"The weights of {layer} were not finite, though the last gradient was."
    elif scaled and (not bad_loss or np.count_nonzero(~np.isfinite(losses)) > 1 or evidence.output_jump):
        where = f", first in the output of {layer}" if source == "forward" else ""
        yield "overflow", f"The run uses a loss scaler, and step after step overflows{where}."
    elif not bad_loss and evidence.facts.get("own_loss") is False:
        if not evidence.odd_ranks and len(evidence.own_losses) < 2:
            yield "other_rank", "This rank's own loss was finite."
        yield "unsafe_operation", ""
    elif source == "backward":
        yield "unsafe_operation", f"The loss was finite; the gradient went bad first in {layer}."
    elif source == "forward" and layer != next(iter(evidence.last_of("activation_rms")), layer):
        yield "unsafe_operation", f"The first output that was not finite is that of {layer}."
    elif bad_loss and evidence.facts.get("sound_weights"):
        yield "bad_batch", "The weights were finite, and the steps before were calm: only the batch was new."
        yield "unsafe_operation", ""


def _dead_units(evidence: Evidence) -> Reasons:
    yield from _rate(evidence)
    yield "dead_units", ""


def _vanishing(evidence: Evidence) -> Reasons:
    if any(share >= 0.8 for share in evidence.last_of("dead_units").values()):
        yield "dead_units", "Most of the units that feed some layer never fire."
    norms = np.array([norm for norm in evidence.last_of("gradient_norm").values() if 0 < norm < np.inf])
    if len(norms) > 3:
        gains = np.diff(np.log10(norms))
        if gains.sum() > 3 and gains.max() < gains.sum() / 2:
            yield (
                "fades_with_depth",
                f"From the last layer to the first, it falls {10 ** gains.sum():.0e}-fold.",
            )
    yield from _rate(evidence)
    yield from _blamed(evidence)


def _blamed(evidence: Evidence) -> Reasons:
    shares = (evidence.facts.get("blame") or {}).get("shares") or {}
    if shares.get("closed_activation", 0) > 0.6:
        yield "dead_units", ""


def _left_out(evidence: Evidence, layer: str | None) -> Reasons:
    updates = evidence.last_of("update_ratio")
    if layer and updates.get(layer) == 0 and evidence.last_of("gradient_norm").get(layer, 0) > 0:
        if any(updates.values()):
            yield "not_in_optimizer", f"{layer} has a gradient and does not move, while other layers do."
        else:
            yield "no_update", "There are gradients, and no layer moves."


def _not_learning(evidence: Evidence) -> Reasons:
    layer = evidence.incident.layer
    if layer in evidence.facts.get("without_gradient", ()):
        yield "cut_graph", f"{layer} has no gradient at all."
    elif evidence.last_of("gradient_norm").get(layer or "") == 0:
        yield from _blamed(evidence)
        yield "zero_gradient", ""
    yield from _left_out(evidence, layer)


def _oscillating(evidence: Evidence) -> Reasons:
    yield "learning_rate", ""


def _collapse(evidence: Evidence) -> Reasons:
    if evidence.incident.peak != 0:  # an easier task gives a lower loss, and not none at all
        yield "repeated_data", ""


def _plateau(evidence: Evidence) -> Reasons:
    update = middle(np.array(list(evidence.last_of("update_ratio").values())))
    if update is not None and update < 1e-6:
        yield "tiny_updates", f"A step changes the median layer by {update:.0e} of its size."
    elif evidence.zigzags:
        yield "learning_rate", "Successive gradients point in opposite directions."


def _stall(evidence: Evidence) -> Reasons:
    phase = re.search(r"in phase (.+?)(?:, at |\.(?: |$))", evidence.incident.message)
    if phase and phase[1] == "data":
        yield "data_loader", ""
    elif phase and phase[1] not in ("train", "startup"):
        yield "hung_phase", ""


def _slowdown(evidence: Evidence) -> Reasons:
    usual, during = evidence.usual("step_seconds"), evidence.during("step_seconds")
    now = during.mean() if len(during) else None  # a loader's workers deliver in bursts
    before, after = evidence.facts.get("data_wait") or (0, 0)
    if usual and now and after - before > (now - usual) / 2 > 0:
        yield "data_loader", f"The wait for data grew from {before:.3g} s to {after:.3g} s a step."


def _memory(evidence: Evidence) -> Reasons:
    yield "memory_leak", ""


def _bad_resume(evidence: Evidence) -> Reasons:
    by_rate = "but its learning rate" in evidence.incident.message
    yield "schedule_not_restored" if by_rate else "weights_not_restored", ""


RULES: dict[str, Callable[[Evidence], Reasons]] = {
    "exploding_gradients": _blow_up,
    "loss_divergence": _blow_up,
    "nonfinite": _nonfinite,
    "dead_units": _dead_units,
    "vanishing_gradients": _vanishing,
    "not_learning": _not_learning,
    "oscillating_gradients": _oscillating,
    "loss_collapse": _collapse,
    "loss_plateau": _plateau,
    "stall": _stall,
    "slowdown": _slowdown,
    "memory_growth": _memory,
    "bad_resume": _bad_resume,
}
