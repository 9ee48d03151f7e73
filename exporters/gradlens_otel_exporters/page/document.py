"""The page's HTML: served, when it asks for its figures, or as a report that holds them."""

import html
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradlens_otel.catalog import FIELDS
from gradlens_otel.diagnosis.stored import incidents_of, peers_of
from gradlens_otel.history.store.reader import Reader
from gradlens_otel_exporters.encoding import encodable, to_json
from gradlens_otel_exporters.page import views
from gradlens_otel_exporters.page.summary import Json, summary

_HERE = Path(__file__).parent
_SCRIPTS = (
    "base.js",
    "source.js",
    "charts.js",
    "heat.js",
    "verdict.js",
    "contact.js",
    "incidents.js",
    "layers.js",
    "timing.js",
    "runs.js",
    "attempts.js",
    "overview.js",
    "compare.js",
    "address.js",
    "main.js",
)
_REPORT_POINTS = 20_000  # of each curve, so that a report can be zoomed too
_REPORT_CELLS = 1_500_000  # of all heat maps
_REPORT_ATTEMPTS = 20
_REPORT_RECORDINGS = 10  # at each end of the list


def chart_library() -> bytes:
    """plotly.js, from Plotly's own package, which is slow to import."""
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise FileNotFoundError("Charts need Plotly: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()


def served(title: str, live: bool) -> str:
    return _page(title, {"live": live, "run": title}, "")


def report(reader: Reader, other: Reader | None) -> str:
    library = chart_library().decode().replace("</script", "<\\/script")
    script = f'<script type="text/plain" id="library">{library}</script>'
    return _page(reader.attempt.run, {"held": whole_run(reader, other)}, script)


def whole_run(reader: Reader, other: Reader | None = None) -> Json:
    """All that a page needs when it has no server to ask."""
    figures = reader.figures()
    cells = min(150_000, _REPORT_CELLS // max(1, len(figures)))
    seen = [one for one in incidents_of(reader, peers_of(reader)) if one.stored.incident.severity != "info"]
    del seen[_REPORT_RECORDINGS:-_REPORT_RECORDINGS]
    label, other_label = _labels(reader, other or reader)
    return {
        "written": time.time(),
        "summary": summary(reader),
        "steps": views.steps(reader, {}, _REPORT_POINTS),
        "layers": [[figure, views.layers(reader, {"figure": figure}, cells)] for figure in figures],
        "movers": views.movers(reader, {}),
        "recordings": [views.recording(one) for one in seen],
        "ranks": views.ranks(reader, {}) if reader.attempt.world_size > 1 else None,
        "parting": other and views.parting(reader, other),
        "label": other and label,
        "other": other and {"run": other_label, "steps": views.steps(other, {}, _REPORT_POINTS)},
        "attempts": [
            _other_attempt(Reader(reader.path, one.number), other)
            for one in reader.attempts[-_REPORT_ATTEMPTS:]
            if one is not reader.attempt
        ],
    }


def _other_attempt(reader: Reader, other: Reader | None) -> Json:
    """Its verdict, its curves and its own comparison, without its layers."""
    return {
        "summary": summary(reader) | {"figures": [], "modules": []},
        "steps": views.steps(reader, {}),
        "parting": other and views.parting(reader, other),
        "movers": {"layers": []},
        "recordings": [],
    }


def _labels(*readers: Reader) -> list[str]:
    """Runs of one name go by their folders, and then by the folders that hold those."""
    choices = [(one.attempt.run, one.path.parent.name, "/".join(one.path.parts[-3:-1])) for one in readers]
    apart = (list(names) for names in zip(*choices, strict=True) if names[0] != names[1])
    return next(apart, [choices[0][0], f"{choices[1][0]} (the other)"])


@cache
def _template() -> list[str]:
    def read(name: str) -> str:
        return (_HERE / name).read_text(encoding="utf-8")

    page = read("page.html").replace("/*STYLE*/", read("page.css"))
    return page.replace("/*SCRIPT*/", "\n".join(map(read, _SCRIPTS))).split("<!--SLOT-->")


def _page(title: str, given: dict[str, Any], library: str) -> str:
    given |= {"joins": [[name, field.joined] for name, field in FIELDS.items()]}
    content = to_json(given).decode().replace("<", "\\u003c")
    slots = (html.escape(encodable(title)), content, library, "")
    return "".join(part + slot for part, slot in zip(_template(), slots, strict=True))
