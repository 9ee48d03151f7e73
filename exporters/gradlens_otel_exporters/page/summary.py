"""What the page shows of a run in words and lists: its verdict, incidents, attempts and checkpoints."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from gradlens_otel import catalog
from gradlens_otel.diagnosis.sighted import MOST_MINOR, is_worth_telling
from gradlens_otel.diagnosis.stored import Seen, explain_stored, incidents_of, peers_of, stored_verdict
from gradlens_otel.diagnosis.timing import stored_timing
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.records import BadBatch, Checkpoint, Incident, Snapshot
from gradlens_otel_exporters.page.curves import labels

Json = dict[str, Any]

_MOST_INCIDENTS = 200  # above info, and as many again of protection's actions, and of the other minor ones
_EXPLAINED = 4  # at each end of the list; the others are when they are opened
_MOST_ACTIONS = 5000  # that are marked on the curves
_MOST_LABELS, _MOST_SPANS = 500, 20_000
_OF_AN_ATTEMPT = (
    *("number", "continues", "state", "host", "started", "updated", "first_step", "last_step", "notes"),
    *("error_type", "error_message", "restart_cause", "restart_step", "lost_steps", "not_restarted"),
)
_OF_AN_EXPLANATION = (
    *("cause", "summary", "evidence", "remedy", "outlook", "outlook_summary", "first_layer", "operation"),
)


def summary(reader: Reader, query: object = None) -> Json:
    attempt = reader.attempt
    seen = incidents_of(reader, peers := peers_of(reader))
    verdict = stored_verdict(reader, peers, seen)
    serious = [one for one in seen if one.stored.incident.severity != "info"]
    minor = [one for one in seen if one.stored.incident.severity == "info"]
    actions = [one for one in minor if one.stored.incident.kind == "protection"]
    others = [one for one in minor if one.stored.incident.kind != "protection"]
    sighted = [one for one in minor if is_worth_telling(one.stored.incident, one.stored.facts)]
    explained = {id(one) for one in serious[:_EXPLAINED] + serious[-_EXPLAINED:] + sighted[-MOST_MINOR:]}
    # Each rank numbers its own, so the number alone does not tell which the verdict means.
    same = [one for one in serious if one.stored.incident.number == verdict.incident]
    meant = max(same, key=lambda one: _gravity(one.stored.incident), default=None)
    listed = [*serious, *actions[-_MOST_INCIDENTS:], *others[-_MOST_INCIDENTS:]]
    del listed[_MOST_INCIDENTS // 2 : max(0, len(serious) - _MOST_INCIDENTS // 2)]
    return {
        "run": attempt.run,
        "attempt": asdict(attempt)
        | {"stack": None, "restart_checkpoint": None, "time_facts": None},  # which may hold paths
        "last_step": reader.stepped.last_step,
        "attempts": [{name: getattr(one, name) for name in _OF_AN_ATTEMPT} for one in reader.attempts[-200:]],
        "verdict": asdict(verdict) | {"redacted": stored_verdict(reader, peers, seen, paths=False).detail},
        "cause": meant and described(meant, explained=True),
        "restarts": [
            {"step": one.first_step, "number": one.number}
            for one in reader.chain[1:]
            if one.first_step is not None
        ],
        "timing": _timing(reader, peers),
        "thinned_until": reader.thinned_until(),
        "incidents": [described(one, id(one) in explained) for one in listed],
        "actions": [[one.stored.incident.step, _action(one)] for one in actions[-_MOST_ACTIONS:]],
        "counts": {"serious": len(serious), "actions": len(actions), "info": len(others)},
        "checkpoints": [_checkpoint(one) for one in reader.checkpoints()[-200:]],
        "marks": _marks(reader),
        "modules": reader.modules(),
        "figures": reader.figures(),
    }


def without_store(run: str, snapshot: Snapshot) -> Json:
    """The summary of a live run that has no store to read."""
    incidents, verdict = snapshot.incidents, snapshot.verdict
    serious = sum(incident.severity != "info" for incident in incidents)
    actions = sum(incident.kind == "protection" for incident in incidents)
    return {
        "run": run,
        "attempt": {"state": snapshot.state, "last_step": snapshot.series.get(catalog.STEP, {}).get(())},
        "verdict": asdict(verdict),
        "cause": next((asdict(one) for one in incidents if one.number == verdict.incident), None),
        "incidents": [asdict(incident) for incident in incidents[-2 * _MOST_INCIDENTS :]],
        "counts": {"serious": serious, "actions": actions, "info": len(incidents) - serious - actions},
        "unstored": True,
    }


def described(seen: Seen, explained: bool) -> Json:
    content = asdict(seen.stored.incident) | {"rank": seen.reader.attempt.rank, "ranks": len(seen.ranks)}
    content |= {"redacted": seen.stored.facts["redacted"], "action": _action(seen)}
    if explained:
        explanation = explain_stored(seen)
        told = {name: getattr(explanation, name) for name in _OF_AN_EXPLANATION}
        return content | {"explanation": told | {"batch": explanation.batch and _batch(explanation.batch)}}
    return content


def _action(seen: Seen) -> str | None:
    return seen.stored.facts.get("symptom") if seen.stored.incident.kind == "protection" else None


def _batch(batch: BadBatch) -> Json:
    """Its file is named from the run's folder, since a page may be shared."""
    return asdict(batch) | {"path": batch.path and "/".join(Path(batch.path).parts[-2:])}


def _gravity(incident: Incident) -> tuple[bool, bool]:
    return incident.resolved_step is None, incident.severity == "critical"


def _timing(reader: Reader, peers: list[Reader]) -> Json:
    found = stored_timing(reader, peers, with_median=False)
    return {
        "rows": found.table(),
        "bottleneck": found.bottleneck,
        "headline": found.headline(),
        "advice": found.advice,
    }


def _checkpoint(checkpoint: Checkpoint) -> Json:
    """Without its stamp, which holds the absolute path."""
    return {name: value for name, value in asdict(checkpoint).items() if name != "stamp"}


def _marks(reader: Reader) -> list[list[Any]]:
    """Each label with the spans of steps that it covers."""
    marks, ends = reader.marks()[-_MOST_SPANS:], {one.number: one.last_step or 0 for one in reader.chain}
    spans: dict[str, list[list[int]]] = {}
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        last = following.step - 1 if following and following.attempt == mark.attempt else ends[mark.attempt]
        for label in labels(mark.tags):
            known = spans.setdefault(label, [])
            if known and known[-1][1] + 1 == mark.step:
                known[-1][1] = last
            else:
                known.append([mark.step, last])
    return [[label, known] for label, known in spans.items()][:_MOST_LABELS]
