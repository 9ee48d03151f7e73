"""The dashboards against Grafana's schema, the rules of its dashboard linter, and the catalogue."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from gradlens_otel.catalog import METRICS
from gradlens_otel.rules.alerts import alert_rules
from gradlens_otel.rules.options import RuleOptions
from grafana.boards import BOARDS, ON_NO_PANEL
from tests.grafana.committed import DASHBOARDS, FILES, RUNBOOK, filled, panels, queries
from tests.support.tools import missing, output_of, tool

each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def test_grafanas_schema_accepts_the_dashboards_and_finds_planted_faults(tmp_path):
    modules = tool("grafana-schema", "node_modules")
    node = shutil.which("node") or missing("Node.js is not installed")
    planted = copy.deepcopy(DASHBOARDS["gradlens-run"])
    by_title = {panel["title"]: panel for panel in panels(planted)}
    by_title["Status"]["gridPosition"] = {}
    by_title["Phase"]["options"]["textMode"] = "label"
    by_title["Step"]["transparent"] = "yes"
    by_title["Loss"]["fieldConfig"]["defaults"]["custom"] = {"lineWidht": 2}
    by_title["Memory"]["fieldConfig"]["defaults"]["unit"] = "byte"
    by_title["Open incidents"]["transformations"][0]["id"] = "join"
    (tmp_path / "planted").write_text(json.dumps(planted))
    script = Path(__file__).with_name("typecheck.cjs")
    faults = output_of(node, script, modules, tmp_path, *FILES, tmp_path / "planted").splitlines()
    titles = ("Status", "Phase", "Step", "Loss", "Memory", "Open incidents")
    assert {fault.split(":")[0] for fault in faults} == {f"planted, {title}" for title in titles}, "\n".join(
        faults
    )


@each_dashboard
def test_variables_follow_the_linter(dashboard):
    variables = {variable["name"]: variable for variable in dashboard["templating"]["list"]}
    assert [name for name, one in variables.items() if one["type"] == "datasource"] == ["datasource"]
    assert (variables["datasource"]["query"], variables["datasource"]["label"]) == (
        "prometheus",
        "Data source",
    )
    for name in ("job", "instance"):
        # The linter asks for ".+", which would hide pushed metrics, as they may lack both labels.
        assert (variables[name]["multi"], variables[name]["allValue"]) == (True, ".*")
    for variable in (one for one in variables.values() if one["type"] == "query"):
        assert variable["datasource"]["uid"] == "${datasource}"
        assert variable["refresh"] == 2  # on a change of the time range
    assert dashboard["editable"] is False


@each_dashboard
def test_panels_follow_the_linter_and_say_what_bad_looks_like(dashboard):
    for panel in panels(dashboard):
        assert panel["title"]
        assert "Bad: " in panel["description"], panel["title"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["targets"]
        assert {one["datasource"]["uid"] for one in (panel, *panel["targets"])} == {"${datasource}"}
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24, f"{panel['title']} overflows its row"


@each_dashboard
def test_queries_follow_the_linter(dashboard):
    for name, target in queries(dashboard):
        found = re.findall(
            r"(\w*\(|)(gradlens_\w+)(\{.*?\}|)(\[.*?\]|)", target["expr"].replace("${run:raw}", "a")
        )
        assert found or "ALERTS{" in target["expr"], name
        for function, metric, matchers, window in found:
            assert 'job=~"$job",instance=~"$instance"' in matchers, name
            is_rate = function in ("rate(", "irate(", "increase(")
            assert (window == "[$__rate_interval]") is is_rate or function == "max_over_time(", name
            assert is_rate is metric.endswith(("_total", "_sum", "_count", "_bucket")), name


def test_every_query_is_valid_promql(promtool, tmp_path):
    expressions = []
    for dashboard in DASHBOARDS.values():
        variables = re.findall(
            r"label_values\((.*?), \w+\)", json.dumps(dashboard["templating"]).replace('\\"', '"')
        )
        for expression in (*variables, *(target["expr"] for _, target in queries(dashboard))):
            expressions.append(filled(dashboard, expression, "a"))
    rules = [{"record": f"query{number}", "expr": one} for number, one in enumerate(expressions)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "a", "rules": rules}]}))
    assert f"{len(rules)} rules found" in output_of(promtool, "check", "rules", tmp_path / "rules.yml")


def test_every_metric_is_on_a_panel_or_marked_as_on_none():
    shown = " ".join(
        one["expr"] for board in DASHBOARDS.values() for panel in panels(board) for one in panel["targets"]
    )
    names = set(re.findall(r"(gradlens_\w+?)(?:_bucket|_sum|_count)?\{", shown))
    assert names == {str(metric) for metric in METRICS if metric not in ON_NO_PANEL}


def test_alerts_and_tables_link_to_dashboards_and_variables_that_exist():
    assert set(DASHBOARDS) == {board.uid for board in BOARDS}
    links = [rule["annotations"]["dashboard_url"] for rule in alert_rules(RuleOptions())]
    links += re.findall(r'"(/d/.*?)"', json.dumps(DASHBOARDS))
    for link in links:
        dashboard = DASHBOARDS[re.search(r"/d/([\w-]+)", link)[1]]
        assert set(re.findall(r"var-(\w+)", link)) <= {one["name"] for one in dashboard["templating"]["list"]}


def test_each_alerts_runbook_link_opens_its_own_section():
    titles = {panel["id"]: panel["title"] for panel in RUNBOOK["panels"]}
    for rule in alert_rules(RuleOptions()):
        address, _, panel = rule["annotations"]["runbook_url"].partition("?viewPanel=")
        assert (address, titles[int(panel)]) == (f"http://localhost:3000/d/{RUNBOOK['uid']}", rule["alert"])
