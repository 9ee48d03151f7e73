"""An incident's evidence, likely cause and remedy, as a record and as text."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from gradlens_otel.catalog import OF_THE_PROCESS
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import listed
from gradlens_otel.detectors.kinds.nonfinite import arose_after_the_batch
from gradlens_otel.detectors.settings import DETECTORS
from gradlens_otel.diagnosis.causes import CAUSES, UNEXPLAINED_STALL
from gradlens_otel.diagnosis.outlook import Outlook, outlook_of
from gradlens_otel.diagnosis.restarts import Restart
from gradlens_otel.diagnosis.sighted import Sighted
from gradlens_otel.diagnosis.timing import TimeReport
from gradlens_otel.records import BadBatch, Incident, Verdict, named

PENDING = "The layer's gradient is taken apart in the next training step. Ask again after that."
_STALE = 2.3  # StableAdamW's paper found a ratio above this before most spikes
_BLAMED = {
    "zero_inputs": "zero inputs",
    "closed_activation": "a closed activation",
    "upstream_gradient": "a vanishing upstream gradient",
    "cancellation": "cancellation",
}


@dataclass(frozen=True)
class Explanation:
    """Why an incident happened. docs/explain.md lists the causes."""

    incident: Incident | None  # None for a layer that was asked about
    cause: str  # "unknown" if the evidence does not decide
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    outlook: Outlook = "unknown"
    outlook_summary: str = ""
    other_causes: tuple[str, ...] = ()  # less likely, and not ruled out
    first_layer: str | None = None
    blame: Mapping[str, float] | None = None  # for a near-zero gradient; the shares add up to 1
    rank: int = 0
    batch: BadBatch | None = None
    operation: str | None = None  # the first that gave NaN or infinity, as autograd names it

    def __str__(self) -> str:
        lines = [("Evidence" if not place else "", line) for place, line in enumerate(self.evidence)]
        lines.append(("Likely cause", f"{self.cause}. {self.summary}"))
        lines += [("Or else", f"{other}. {CAUSES[other].summary}") for other in self.other_causes]
        lines += [("Try", self.remedy), ("Outlook", self.outlook_summary)]
        if (incident := self.incident) is None:
            head = f"The gradient of {named(self.first_layer or '')}"
        else:
            where = f", on rank {self.rank}" if self.rank else ""
            head = f"Incident {incident.number}: {incident.severity} {incident.kind} at step {incident.step:,}{where}"
            lines.insert(0, ("What", incident.message))
        return "\n".join([head, *(_row(label, text) for label, text in lines if text)])


class Explanations(list[Explanation]):
    """A list that prints as a report. A whole run's has its `verdict` and `timing`, a stored one's its `restarts`."""

    def __init__(
        self,
        explanations: Iterable[Explanation] = (),
        verdict: Verdict | None = None,
        restarts: Iterable[Restart] = (),
        timing: TimeReport | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__(explanations)
        self.verdict, self.restarts, self.timing = verdict, list(restarts), timing
        self.notes = list(notes)  # on how a resumed attempt compares with the one before

    def __repr__(self) -> str:
        if (verdict := self.verdict) is None:
            return "\n\n".join(map(str, self)) or "No incident above info."
        rows = [("", verdict.detail), ("Exception", str(verdict.failure or ""))]
        rows += [("Resumed", note) for note in self.notes]
        lines = [f"Verdict: {verdict.level}. {verdict.headline}.", *(_row(*row) for row in rows if row[1])]
        told = ["\n".join(lines), *map(str, self.restarts), *_without_repeats(self)]
        if (timing := self.timing) is not None and timing.is_worth_telling:
            told.append(f"{timing.headline()}\n{_row('', timing.advice)}")
        return "\n\n".join(told)


def _without_repeats(explanations: Iterable[Explanation]) -> Iterator[str]:
    """Ruined weights make the same operation fail in step after step."""

    def subject(one: Explanation) -> object:
        minor = one.incident and one.incident.severity == "info" and not (one.batch and one.batch.rows)
        return (one.cause, one.operation, one.first_layer, one.rank) if minor else id(one)

    for _, (first, *more) in groupby(explanations, subject):
        steps = ", ".join(f"{one.incident.step:,}" for one in more if one.incident)
        yield f"{first}\n{_row('Also at step', steps)}" if more else str(first)


def explain(evidence: Evidence, folder: Path | None = None) -> Explanation:
    """`folder` is the run's, in which a batch may have been saved."""
    incident, blame = evidence.incident, evidence.facts.get("blame")
    sighted = Sighted.of(evidence, folder)
    if incident.severity == "info":  # it has no recording
        return _briefly(evidence, sighted)
    with np.errstate(all="ignore"):
        reasons = list(DETECTORS[incident.kind].reasons(evidence)) if incident.kind in DETECTORS else []
        # Behind a known operation, which gradients go bad says only how far its NaN has flowed back.
        moved = None if sighted.operation else evidence.first_to_move
        of_figures = incident.kind not in OF_THE_PROCESS
        observed = [*_observations(evidence, moved), *_of_adam(evidence)] if of_figures else []
        outlook, outlook_summary = outlook_of(evidence)
    cause, *others = sighted.causes([cause for cause, _ in reasons])
    sighted = sighted.given(cause)
    lines = [
        *sighted.lines(),
        *observed,
        *(reason for _, reason in reasons if reason),
        *([blame_line(blame)] if blame and blame["shares"] else []),
    ]
    if not evidence.recording and incident.kind not in OF_THE_PROCESS:
        lines.append("Its recording is no longer kept.")
    alone = moved[1][0] if moved and len(moved[1]) == 1 else None
    return Explanation(
        incident,
        cause,
        CAUSES[cause].summary,
        tuple(dict.fromkeys(lines)),
        UNEXPLAINED_STALL if (incident.kind, cause) == ("stall", "unknown") else CAUSES[cause].remedy,
        outlook,
        outlook_summary,
        tuple(others),
        incident.layer or sighted.layer or alone,
        blame and blame["shares"],
        evidence.rank,
        sighted.batch,
        sighted.operation and sighted.operation.name,
    )


def _briefly(evidence: Evidence, sighted: Sighted) -> Explanation:
    operation = sighted.operation
    given = operation is not None and operation.outside and not arose_after_the_batch(evidence.facts)
    cause, *others = sighted.causes(["bad_batch" if given else "unsafe_operation"] if operation else [])
    return Explanation(
        evidence.incident,
        cause,
        CAUSES[cause].summary,
        tuple(sighted.lines()),
        CAUSES[cause].remedy,
        other_causes=tuple(others),
        first_layer=sighted.layer,
        rank=evidence.rank,
        batch=sighted.batch,
        operation=operation and operation.name,
    )


def explain_layer(layer: str, blame: Mapping[str, Any] | None) -> Explanation:
    """Of a layer that the user asked about."""
    if blame is None:
        return Explanation(None, "unknown", CAUSES["unknown"].summary, (PENDING,), "", first_layer=layer)
    shares = blame["shares"] or {}
    cause = next((name for name, share in shares.items() if share > 0.5), "unknown")
    summary = f"Mostly {_BLAMED[cause]}." if cause in _BLAMED else CAUSES["unknown"].summary
    return Explanation(
        None, cause, summary, (blame_line(blame),), "", first_layer=layer, blame=blame["shares"]
    )


def blame_line(blame: Mapping[str, Any]) -> str:
    where = f"At step {blame['step']:,}, the gradient of {named(blame['layer'])}"
    if not blame["shares"]:
        return f"{where} {blame['why_not']}."
    split = ", ".join(f"{share:.0%} to {_BLAMED[name]}" for name, share in blame["shares"].items())
    return f"{where} was near zero. The blame goes {split}."


def _observations(evidence: Evidence, moved: tuple[int, list[str], int] | None) -> Iterator[str]:
    if change := evidence.rate_jump:
        whose = "" if change.group is None else f" of group {change.group}"
        yield f"The learning rate{whose} jumped from {change.before:.3g} to {change.after:.3g} at step {change.step:,}."
    elif change := evidence.rate_climb:
        yield f"The learning rate had climbed from {change.before:.3g} at step {change.step:,} to {change.after:.3g}."
    elif len(rates := evidence.between("learning_rate", last=evidence.incident.detected_step)[1]):
        yield f"The learning rate was {rates[-1]:.3g}, with no jump up before."
    if odd := evidence.odd_ranks:
        ranks = f"rank{'s' * (len(odd) > 1)} {', '.join(map(str, odd[:8]))}{' and more' * (len(odd) > 8)}"
        yield f"At the onset, the loss was off on {ranks} only."
    if change := evidence.loss_leap:
        yield f"The loss leapt from {change.before:.4g} to {change.after:.4g} in one step."
    if moved:
        step, layers, count = moved
        if len(layers) == 1:
            yield f"The gradient of {named(layers[0])} moved first, at step {step:,}."
        else:
            some = "all" if len(layers) == count else f"{len(layers)} of the"
            yield f"The gradients of {some} {count} layers moved together, at step {step:,}."
    if change := evidence.weight_jump:
        yield f"The weights of {named(change.layer or '')} had grown {_fold(change.factor)} by step {change.step:,}."
    if (change := evidence.update_change) and change.factor > 3:
        yield f"Updates were {change.factor:,.0f} times as large at step {change.step:,}, in the median layer."
    if change := evidence.output_jump:
        where = named(change.layer or "")
        yield f"Activations had grown {_fold(change.factor)} by step {change.step:,}, first in {where}."


def _of_adam(evidence: Evidence) -> Iterator[str]:
    ratios, shares = map(evidence.last_of, ("adam_gradient_to_moment", "adam_epsilon_share"))
    layer = max(ratios, key=ratios.__getitem__, default=None)
    if layer is not None and _STALE < ratios[layer] < np.inf:
        yield f"The gradient of {named(layer)} was {ratios[layer]:.1f} times what Adam expected."
    if swamped := [layer for layer, share in shares.items() if share > 0.5]:
        yield f"Adam's epsilon outweighs the gradient in {listed(swamped)}. A smaller eps would speed it up."


def _fold(factor: float) -> str:
    return "without bound" if factor == np.inf else f"{factor:,.{int(factor < 10)}f}-fold"


def _row(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        118,
        initial_indent=f"  {label:14}",
        subsequent_indent=" " * 16,
        break_long_words=False,
        break_on_hyphens=False,
    )
