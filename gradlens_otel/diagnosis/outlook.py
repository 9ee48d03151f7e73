"""Whether a run gets over an incident by itself."""

from typing import Literal

import numpy as np

from gradlens_otel.catalog import BLOW_UPS
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.history.store.tables import measured, middle, nonfinite

Outlook = Literal["recovered", "recovering", "ongoing", "rollback", "restarted", "ended", "unknown"]

_SETTLING = 60  # steps; an incident ends only once 30 in a row have been sound


def outlook_of(evidence: Evidence) -> tuple[Outlook, str]:
    incident = evidence.incident
    if evidence.facts.get("restarted"):
        return "restarted", "It was open when the process ended, and the run has restarted since."
    usual = evidence.usual("loss")
    if incident.resolved_step is not None:
        end, ended = evidence.facts.get("loss_at_end"), f"It ended at step {incident.resolved_step:,}"
        if incident.kind in BLOW_UPS and usual is not None and end is not None and _high(end, usual):
            return "unknown", f"{ended}, but with the loss at {end:.4g}, where it had been {usual:.4g}."
        if incident.kind == "loss_collapse" and usual is not None and end is not None and _high(usual, end):
            return "unknown", f"{ended}, but only as the lower loss had become the usual one."
        pace, usual_pace = evidence.facts.get("step_seconds_at_end"), evidence.usual("step_seconds")
        if incident.kind == "slowdown" and pace and usual_pace and _high(pace, usual_pace):
            slower = f"steps of {pace:.3g} s, where they had taken {usual_pace:.3g} s"
            return "unknown", f"{ended}, but with {slower}."
        return "recovered", f"{ended}."
    if incident.kind == "bad_resume":
        return "rollback", "It needs another restart."
    if incident.kind not in BLOW_UPS:
        return _lasting(evidence, "")
    return _while_open(evidence, usual)


def _while_open(evidence: Evidence, usual: float | None) -> tuple[Outlook, str]:
    incident = evidence.incident
    latest = evidence.latest.rows(evidence.latest.steps >= incident.step)
    losses = latest.column("loss")[measured(latest.column("loss"))]
    back = "It needs a rollback"
    if incident.checkpoint_step is not None:
        back += f" to step {incident.checkpoint_step:,}"
        if len(latest.steps) and (lost := int(latest.steps[-1]) - incident.checkpoint_step) > 1:
            back += f", now {lost:,} steps back"
    source = (evidence.facts.get("origin") or [None])[0]
    untried = source in ("weight", "statistics") and len(latest.steps) <= 1
    if untried or (latest.column("nonfinite_weights")[-3:] == 1).any():
        what = "running statistics" if source == "statistics" else "weights"
        return "rollback", f"{back}: the {what} are not finite."
    if len(losses) >= 3 and nonfinite(losses[-3:]).all():
        return "rollback", f"{back}: the loss stays not finite."
    if len(losses) < 10 or usual is None or (now := middle(losses[-10:])) is None:
        recovers = "had recovered" if evidence.ended else "recovers"
        return "unknown", f"There are too few steps to tell whether it {recovers}."
    state = f"the loss is {now:.4g}, where it was {usual:.4g}"
    norm, usual_norm = middle(latest.column("grad_norm")[-10:]), evidence.usual("grad_norm")
    recovering = "It was recovering when the run ended," if evidence.ended else "It is recovering"
    earlier = middle(losses[: len(losses) // 2]) or np.inf
    with np.errstate(all="ignore"):
        falling = earlier - now > 2 * (middle(np.abs(np.diff(losses[-10:]))) or 0)
    if not _high(now, usual):
        if norm is not None and usual_norm and norm >= 3 * usual_norm:
            return _lasting(evidence, f", but {state}, so the weights may be unharmed")
        # A run that was really back would have ended its incident by now. Its `usual` may be of earlier trouble.
        young = latest.steps[-1] - incident.detected_step <= _SETTLING
        if (falling or young) and not nonfinite(latest.column("grad_norm")[-3:]).any():
            return "recovering", f"{recovering} at step {int(latest.steps[-1]):,}: {state}."
        return _lasting(evidence, f": the loss is {now:.4g}, and the last steps show no recovery")
    jump, rate = evidence.rate_jump, middle(latest.column("learning_rate")[-3:]) or 0
    if jump and jump.group is None and rate > jump.after / 2:
        return "rollback", f"{back}: {state}, and the learning rate is still as high."
    if falling and now < usual + 0.5 * abs(usual) and now - usual < 0.7 * (earlier - usual):
        if norm is not None and usual_norm and norm >= 10 * usual_norm:
            return _lasting(evidence, f": the gradients stay high, though {state}, and falling")
        return "recovering", f"{recovering} at step {int(latest.steps[-1]):,}: {state}, and falling."
    return "rollback", f"{back}: {state}."


def _lasting(evidence: Evidence, detail: str) -> tuple[Outlook, str]:
    if evidence.ended:
        return "ended", f"It lasted until the run ended{detail}."
    return "ongoing", f"It is still going on{detail}."


def _high(loss: float, usual: float) -> bool:
    return loss > usual + 0.15 * abs(usual)
