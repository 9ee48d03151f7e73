"""What the page asks for, as JSON. Arrays go as base64 of little-endian floats, in which NaN can travel."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from gradlens_otel import catalog
from gradlens_otel.diagnosis.comparison import compare
from gradlens_otel.diagnosis.stored import Seen, explain_stored, incidents_of, peers_of, stored_verdict
from gradlens_otel.diagnosis.timing import stored_timing
from gradlens_otel.groups import join_values
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import ABSENT, EMPTY, StepTable, measured, middle
from gradlens_otel.records import Checkpoint, Floats, Incident, Snapshot
from gradlens_otel_exporters.page.curves import (
    EVERYTHING,
    MOST_SAMPLES,
    Curve,
    Span,
    curves,
    cut_down,
    heat,
    labels,
    throughput_of,
)

Json = dict[str, Any]
Query = Mapping[str, str]

_MOST_INCIDENTS = 200  # above info, and as many again that are not
_EXPLAINED = 4  # at each end of the list; the others are when they are opened
_MOST_LABELS, _MOST_SPANS = 500, 20_000
_DRAWN_RANKS = 16
_OF_AN_ATTEMPT = ("number", "continues", "state", "host", "started", "updated", "first_step", "last_step")
_OF_AN_ATTEMPT += ("error_type", "error_message", "restart_cause", "restart_step", "lost_steps")  # type: ignore[assignment]


def attempt_in(query: Query) -> int | None:
    if (given := query.get("attempt")) and not (given.isascii() and given.isdigit() and len(given) < 10):
        raise ValueError("An attempt is known by its number.")
    return int(given) if given else None


def parting(reader: Reader, other: Reader) -> Json:
    found = compare(reader, other)
    return found._asdict() | {"parting": found.parting and found.parting._asdict()}


def summary(reader: Reader, query: Query) -> Json:
    attempt = reader.attempt
    seen = incidents_of(reader, peers := peers_of(reader))
    verdict = stored_verdict(reader, peers, seen)
    serious = [one for one in seen if one.stored.incident.severity != "info"]
    minor = [one for one in seen if one.stored.incident.severity == "info"]
    explained = {id(one) for one in serious[:_EXPLAINED] + serious[-_EXPLAINED:]}
    # Each rank numbers its own, so the number alone does not tell which the verdict means.
    same = [one for one in serious if one.stored.incident.number == verdict.incident]
    meant = max(same, key=lambda one: _gravity(one.stored.incident), default=None)
    if len(serious) > _MOST_INCIDENTS:
        listed = serious[: _MOST_INCIDENTS // 2] + serious[-_MOST_INCIDENTS // 2 :]
    else:
        listed = serious
    return {
        "run": attempt.run,
        "attempt": asdict(attempt)
        | {"stack": None, "restart_checkpoint": None, "time_facts": None},  # which may hold paths
        "last_step": reader.stepped.last_step,
        "attempts": [{name: getattr(one, name) for name in _OF_AN_ATTEMPT} for one in reader.attempts[-200:]],
        "verdict": asdict(verdict) | {"redacted": stored_verdict(reader, peers, seen, paths=False).detail},
        "cause": meant and _incident(meant, explained=True),
        "restarts": [
            {"step": one.first_step, "number": one.number}
            for one in reader.chain[1:]
            if one.first_step is not None
        ],
        "timing": _timing(reader, peers),
        "thinned_until": reader.thinned_until(),
        "incidents": [_incident(one, id(one) in explained) for one in listed + minor[-_MOST_INCIDENTS:]],
        "counts": {"serious": len(serious), "info": len(minor)},
        "checkpoints": [_checkpoint(one) for one in reader.checkpoints()[-200:]],
        "marks": _marks(reader),
        "modules": reader.modules(),
        "figures": reader.figures(),
    }


def without_store(run: str, snapshot: Snapshot) -> Json:
    """The summary of a live run that has no store to read."""
    incidents, verdict = snapshot.incidents, snapshot.verdict
    serious = sum(incident.severity != "info" for incident in incidents)
    return {
        "run": run,
        "attempt": {"state": snapshot.state, "last_step": snapshot.series.get(catalog.STEP, {}).get(())},
        "verdict": asdict(verdict),
        "cause": next((asdict(one) for one in incidents if one.number == verdict.incident), None),
        "incidents": [asdict(incident) for incident in incidents[-2 * _MOST_INCIDENTS :]],
        "counts": {"serious": serious, "info": len(incidents) - serious},
        "unstored": True,
    }


def steps(reader: Reader, query: Query, points: int = 2000) -> Json:
    found = curves(reader, _span(query), points, query.get("mark"))
    return {
        "curves": [[name, _curves(pieces)] for name, pieces in found.items()],
        "throughput": throughput_of(found),
    }


def layers(reader: Reader, query: Query, cells: int = 150_000) -> Json:
    table = reader.not_redone(query.get("figure", "gradient_norm"), span=_span(query), most_rows=MOST_SAMPLES)
    return _matrix(
        heat(in_model_order(reader, table), min(400, max(20, cells // max(1, len(table.columns)))))
    )


def layer(reader: Reader, query: Query) -> Json:
    """A module's own figures, or else those of all within it, joined."""
    name, found = query.get("name", ""), []
    within = [one.name for one in reader.modules() if name == "(root)" or one.name.startswith(f"{name}.")]
    for figure in reader.figures():
        field = catalog.FIELDS.get(figure)
        names = [name, *within] if field is not None else [name]
        table = reader.not_redone(figure, names, most_rows=(1 if within else 10) * MOST_SAMPLES)
        if table.columns:
            values = table.values[0]
            if field is not None and len(table.columns) > 1:
                known = measured(table.values)
                filled = np.where(
                    known, table.values, {"norm": 0, "max": -np.inf, "min": np.inf}[field.joined]
                )
                values = np.where(known.any(axis=0), join_values(filled, field.joined), ABSENT)
            found.append([figure, _curves([Curve(*cut_down(table.steps, values, 1000))])])
    return {"curves": found}


def movers(reader: Reader, query: Query) -> Json:
    """Each layer's weight norm at the first and the last sample, and the usual size of its updates."""
    weights = reader.not_redone("weight_norm", most_rows=MOST_SAMPLES)
    updates = reader.not_redone("update_ratio", most_rows=5 * MOST_SAMPLES)
    usual = {name: middle(values) for name, values in zip(updates.columns, updates.values, strict=True)}
    rows = []
    for name, values in zip(weights.columns, weights.values, strict=True):
        if len(known := values[measured(values)]):
            rows.append({"layer": name, "first": known[0], "last": known[-1], "update": usual.get(name)})
    return {"layers": rows}


def incident(reader: Reader, query: Query) -> Json:
    wanted = (int(query.get("rank", reader.attempt.rank)), int(query.get("number", "")))
    for seen in incidents_of(reader, peers_of(reader)):
        if (seen.reader.attempt.rank, seen.stored.incident.number) == wanted:
            return recording(seen)
    raise LookupError("There is no such incident.")


def recording(seen: Seen) -> Json:
    reader, one = seen.reader, seen.stored.incident
    tables = reader.recording(one.number)
    drawn, span = ("loss", "grad_norm", "learning_rate"), (one.step - 200, one.detected_step + 50)
    whole = (tables.get(STEPS) or reader.not_redone(STEPS, drawn, span, most_rows=5000)).only(drawn)
    pieces = [Curve(*cut_down(whole.steps, values, 2000)) for values in whole.values]
    norms = in_model_order(reader, tables.get("gradient_norm", EMPTY))
    return {
        "incident": _incident(seen, explained=one.severity != "info"),
        "curves": [[name, _curves([piece])] for name, piece in zip(whole.columns, pieces, strict=True)],
        "layers": _matrix(heat(norms, max(100, 200_000 // max(1, len(norms.columns))))),
    }


def ranks(reader: Reader, query: Query) -> Json:
    rows = []
    for place, peer in enumerate(sorted([reader, *peers_of(reader)], key=lambda one: one.attempt.rank)):
        attempt = peer.attempt
        recent = peer.not_redone(
            STEPS, ("loss", "step_seconds"), ((attempt.last_step or 0) - 99, EVERYTHING[1])
        )
        row: Json = {name: getattr(attempt, name) for name in ("rank", "host", "state", "last_step")}
        row |= {name: middle(recent.column(name)) for name in ("loss", "step_seconds")}
        row["incidents"] = sum(one.incident.severity != "info" for one in peer.incidents())
        if place < _DRAWN_RANKS:
            found = curves(peer, points=600, most_metrics=0)
            row["curves"] = [[name, _curves(found.get(name, []))] for name in ("loss", "step_seconds")]
        rows.append(row)
    return {"ranks": rows}


VIEWS: dict[str, Callable[[Reader, Query], Json]] = {
    view.__name__: view for view in (summary, steps, layers, layer, movers, incident, ranks)
}


def in_model_order(reader: Reader, table: StepTable) -> StepTable:
    places = {module.name: place for place, module in enumerate(reader.modules())}
    return table.only(sorted(table.columns, key=lambda name: places.get(name, len(places))))


def _gravity(incident: Incident) -> tuple[bool, bool]:
    return incident.resolved_step is None, incident.severity == "critical"


def _span(query: Query) -> Span:
    return float(query.get("first", EVERYTHING[0])), float(query.get("last", EVERYTHING[1]))


def _incident(seen: Seen, explained: bool) -> Json:
    content = asdict(seen.stored.incident) | {"rank": seen.reader.attempt.rank, "ranks": len(seen.ranks)}
    content["redacted"] = seen.stored.facts["redacted"]
    if explained:
        explanation = explain_stored(seen)
        names = ("cause", "summary", "evidence", "remedy", "outlook", "outlook_summary", "first_layer")
        content["explanation"] = {name: getattr(explanation, name) for name in names}
    return content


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


def _encoded(values: Floats, dtype: str = "<f8") -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _curves(pieces: list[Curve]) -> list[Json]:
    return [
        {"x": _encoded(one.steps), "y": _encoded(one.values), "redone": one.redone, "sparse": one.sparse}
        for one in pieces
    ]


def _matrix(table: StepTable) -> Json:
    most = np.finfo(np.float32).max
    values = np.where(np.isinf(table.values), table.values, table.values.clip(-most, most))
    return {"layers": table.columns, "x": _encoded(table.steps), "z": _encoded(values, "<f4")}
