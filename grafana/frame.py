"""What is around the panels: variables, links and annotations."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

from gradlens_otel import catalog
from grafana.panels import DATASOURCE, Panel
from grafana.queries import every_run, this_run

TAG = "gradlens"
_GRAVE = 'severity!="info"'

# The SDK knows only the fields that all data sources share, so Prometheus's own are added to its output.
_ANNOTATIONS = {
    "Incidents": {
        "iconColor": "red",
        "expr": f"min by (kind, layer, step) ({this_run.peak(catalog.INCIDENT_START, _GRAVE)}) * 1000",
        "titleFormat": "{{kind}}",
        "textFormat": "From step {{step}} {{layer}}",
        "useValueForTime": True,
    },
    "Ends of attempts": {
        "iconColor": "orange",
        "expr": f"max by (number, ending, steps) ({this_run.peak(catalog.EARLIER_ATTEMPT)}) * 1000",
        "titleFormat": "Attempt {{number}}: {{ending}}",
        "textFormat": "Steps {{steps}}",
        "useValueForTime": True,
    },
    "Starts and restarts": {
        "iconColor": "blue",
        "expr": f"max({this_run.peak(catalog.RUN_START)}) * 1000",
        "titleFormat": "Started",
        "useValueForTime": True,
    },
}


@dataclass(frozen=True)
class Board:
    name: str
    description: str
    rows: Mapping[str, Sequence[Panel]]
    one_run: bool = True

    @property
    def uid(self) -> str:
        return f"gradlens-{self.name.lower()}"

    def to_json(self, indent: int | None = None) -> str:
        content: dict[str, Any] = json.loads(JSONEncoder().encode(self._builder().build()))
        for number, panel in enumerate(content["panels"], 1):
            panel["id"] = number
            panel.get("options", {}).pop("footer", None)  # a default of the SDK that newer Grafana lacks
        for variable in content["templating"]["list"]:  # the SDK gives all the fields of an interval variable
            for name in ("auto", "auto_min", "auto_count"):
                variable.pop(name, None)
        for annotation in content["annotations"].get("list", []):
            annotation |= _ANNOTATIONS[annotation["name"]]
        return json.dumps(content, indent=indent, sort_keys=True) + "\n"

    def _builder(self) -> dashboard.Dashboard:
        board = dashboard.Dashboard(f"Gradlens / {self.name}").uid(self.uid).description(self.description)
        board.tags([TAG]).readonly().refresh("30s").time("now-6h", "now").tooltip(
            models.DashboardCursorSync.CROSSHAIR
        )
        others = dashboard.DashboardLink("Gradlens").type(models.DashboardLinkType.DASHBOARDS).tags([TAG])
        board.link(others.include_vars(True).keep_time(True))
        board.with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        for label in ("job", "instance", "namespace"):
            # Not ".+": pushed metrics may have none of these labels.
            variable = _variable(label, str(catalog.RUN_INFO)).multi(True).include_all(True).all_value(".*")
            board.with_variable(variable.current(models.VariableOption(True, ["All"], ["$__all"])))
        if self.one_run:
            board.with_variable(_variable("run", every_run(catalog.RUN_INFO)))
            for name in _ANNOTATIONS:
                board.annotation(dashboard.AnnotationQuery().name(name).datasource(DATASOURCE))
        for title, panels in self.rows.items():
            board.with_row(dashboard.Row(title))
            for panel in panels:
                panel.build().grid_pos.x = panel.build().grid_pos.y = 0  # the SDK keeps an earlier layout
                board.with_panel(panel)
        return board


def _variable(label: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(DATASOURCE)
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.ALPHABETICAL_ASC)
    return variable.query(f"label_values({series}, {label})")
