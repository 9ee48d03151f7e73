"""The reasoning about causes that several detectors share."""

from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Reasons
from gradlens_otel.records import named

_STEADY_LOW, _STEADY_HIGH = 0.8, 1.25  # factors of a weight norm
_LOSS_MOVED, _GREW_ON = 0.2, 10  # share of the usual loss; times the gradient at the onset
_MOSTLY = 0.6  # share of the blame


def rate_jumped(evidence: Evidence) -> Reasons:
    if evidence.rate_jump:
        yield "learning_rate", ""


def odd_ranks(evidence: Evidence) -> Reasons:
    if evidence.odd_ranks:
        yield "bad_batch", "If the same host does it again, suspect its hardware."


def blow_up(evidence: Evidence) -> Reasons:
    yield from rate_jumped(evidence)
    yield from left_out(evidence, evidence.incident.layer)
    if (since := evidence.piling_since) is not None:
        yield "gradients_not_cleared", f"Since step {since:,}, each gradient is the one before plus a little."
    elif evidence.facts.get("symptom") == "piling" and not evidence.loss_leap:
        # The detector sees slower piles.
        yield "gradients_not_cleared", ""
    yield from odd_ranks(evidence)
    if evidence.loss_leap:
        weights = evidence.changes("weight_norm")
        if evidence.weight_jump:
            yield "corrupt_weights", ""
        elif weights and all(_STEADY_LOW < one.factor < _STEADY_HIGH for one in weights):
            yield "data_change", "No layer's weights changed much in size."
    elif evidence.zigzags:
        yield "learning_rate", "Successive gradients point in opposite directions: each step overshoots."
    elif evidence.rate_climb:
        yield "learning_rate", ""
    elif since is None and evidence.incident.kind == "exploding_gradients":
        usual, losses, moved = evidence.usual("loss"), evidence.during("loss"), evidence.first_to_move
        calm = usual is not None and len(losses) and losses[0] < usual + _LOSS_MOVED * abs(usual)
        if calm and moved and len(moved[1]) < moved[2]:
            norms = evidence.during("grad_norm")
            if not evidence.rose_before and len(norms) and norms.max() < _GREW_ON * norms[0]:
                yield "unstable_layer", "The gradient leapt in one step, before the loss had moved."


def left_out(evidence: Evidence, layer: str | None) -> Reasons:
    updates = evidence.last_of("update_ratio")
    if layer and updates.get(layer) == 0 and evidence.last_of("gradient_norm").get(layer, 0) > 0:
        alone = f"Other layers move, and {named(layer)} does not, though it has a gradient."
        if not any(updates.values()):
            yield "no_update", "There are gradients, and no layer moves."
        elif not evidence.facts.get("in_optimizer"):
            yield "not_in_optimizer", alone
        elif evidence.facts.get("half_precision") and not evidence.facts.get("group_at_rest"):
            yield "rounded_away", f"{alone} The optimizer holds it, in {evidence.facts['half_precision']}."
        else:
            yield "tiny_updates", f"{alone} The optimizer holds it, so look at its group's learning rate."


def closed_activation(evidence: Evidence) -> Reasons:
    shares = (evidence.facts.get("blame") or {}).get("shares") or {}
    if shares.get("closed_activation", 0) > _MOSTLY:
        yield "dead_units", ""
