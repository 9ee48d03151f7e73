"""What the page asks for, as JSON. Arrays go as base64 of little-endian floats, in which NaN can travel."""

import base64
from collections.abc import Callable, Mapping

import numpy as np

from gradlens_otel import catalog
from gradlens_otel.diagnosis.comparison import compare
from gradlens_otel.diagnosis.sighted import is_worth_telling
from gradlens_otel.diagnosis.stored import Seen, incidents_of, peers_of, stored_verdict
from gradlens_otel.groups import join_values
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import ABSENT, EMPTY, StepTable, measured, middle
from gradlens_otel.records import Floats
from gradlens_otel_exporters.page.curves import (
    EVERYTHING,
    MOST_ROWS,
    MOST_SAMPLES,
    Curve,
    Span,
    curves,
    cut_down,
    heat,
    objective_of,
    throughput_of,
)
from gradlens_otel_exporters.page.summary import Json, described, summary

Query = Mapping[str, str]

_DRAWN_RANKS = 16


def attempt_in(query: Query) -> int | None:
    if (given := query.get("attempt")) and not (given.isascii() and given.isdigit() and len(given) < 10):
        raise ValueError("An attempt is known by its number.")
    return int(given) if given else None


def parting(reader: Reader, other: Reader) -> Json:
    """With how the other run stands, since the rest of the page speaks of this one only."""
    found = compare(reader, other)
    seen = incidents_of(other, peers := peers_of(other))
    serious = [one.stored.incident for one in seen if one.stored.incident.severity != "info"]
    verdict = stored_verdict(other, peers, seen, paths=False)
    return found._asdict() | {
        "parting": found.parting and found.parting._asdict(),
        "verdict": {"level": verdict.level, "headline": verdict.headline},
        "incidents": [{"kind": one.kind, "step": one.step, "layer": one.layer} for one in serious],
    }


def steps(reader: Reader, query: Query, points: int = 2000) -> Json:
    found = curves(reader, _span(query), points, query.get("mark"))
    return {
        "curves": [[name, _curves(pieces)] for name, pieces in found.items()],
        "throughput": throughput_of(found),
        "objective": objective_of(reader, found),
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
    pieces = {name: Curve(*cut_down(whole.steps, whole.column(name), 2000)) for name in whole.columns}
    if objective := objective_of(
        reader, reader.columns(STEPS)
    ):  # a recording holds none of the user's metrics
        reach = (min(whole.steps, default=span[0]), max(whole.steps, default=span[1]))
        logged = reader.not_redone(STEPS, (objective,), (min(span[0], reach[0]), reach[1]), MOST_ROWS)
        pieces[objective] = Curve(*cut_down(logged.steps, logged.column(objective), 2000))
    norms = in_model_order(reader, tables.get("gradient_norm", EMPTY))
    return {
        "incident": described(seen, one.severity != "info" or is_worth_telling(one, seen.stored.facts)),
        "curves": [[name, _curves([piece])] for name, piece in pieces.items() if len(piece.steps)],
        "objective": objective,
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


def _span(query: Query) -> Span:
    return float(query.get("first", EVERYTHING[0])), float(query.get("last", EVERYTHING[1]))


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
