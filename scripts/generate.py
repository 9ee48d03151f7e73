"""Rewrite the generated files: `make docs`. A test fails when one is stale."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from gradlens_otel.catalog import METRICS, Counter, Gauge, Histogram
from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions
from grafana import runbook
from grafana.boards import BOARDS
from scripts.commands_page import commands_page

ROOT = Path(__file__).resolve().parent.parent
_CHART = "deploy/helm/gradlens-otel/files"

_GENERATED_BELOW = "<!-- The rest is generated from gradlens_otel/catalog/ by `make docs`. -->\n"
_METRICS_HEAD = """
| Prometheus name | Type | Labels | Meaning | OpenTelemetry name and unit |
|---|---|---|---|---|
"""


def metrics_page() -> str:
    rows = []
    for metric in METRICS:
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        otel = ", ".join(f"`{part}`" for part in (metric.name, metric.unit) if part)
        kind = next(one.__name__.lower() for one in (Counter, Histogram, Gauge) if isinstance(metric, one))
        rows.append(f"| `{metric}` | {kind} | {labels} | {metric.description} | {otel} |\n")
    written = (ROOT / "docs/metrics.md").read_text(encoding="utf-8").partition(_GENERATED_BELOW)[0]
    return written + _GENERATED_BELOW + _METRICS_HEAD + "".join(rows)


GENERATED: dict[str, Callable[[], str]] = {
    "docs/commands.md": commands_page,
    "docs/metrics.md": metrics_page,
    "deploy/prometheus/alerts.yml": lambda: render(RuleOptions()),
    **{f"grafana/dashboards/{board.uid}.json": partial(board.to_json, indent=1) for board in BOARDS},
    f"grafana/dashboards/{runbook.UID}.json": partial(runbook.to_json, indent=1),
    # A chart can read only its own files, and a link would not survive in a wheel.
    f"{_CHART}/alerts.yml": lambda: render(RuleOptions()),
    **{f"{_CHART}/{board.uid}.json": board.to_json for board in BOARDS},
    f"{_CHART}/{runbook.UID}.json": runbook.to_json,
}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        (ROOT / name).write_text(generate(), encoding="utf-8")
        print(f"Wrote {name}")
