"""The dashboards as they are committed, which is what Grafana gets."""

import json
import re

from tests.support.tools import ROOT

FILES = sorted((ROOT / "grafana/dashboards").glob("*.json"))
DASHBOARDS = {file.stem: json.loads(file.read_text()) for file in FILES}
RUNBOOK = DASHBOARDS.pop("gradlens-runbook")


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def queries(dashboard):
    """Each panel's and annotation's query, with a name for it."""
    for panel in panels(dashboard):
        for target in panel["targets"]:
            yield f"{dashboard['uid']}: {panel['title']}, {target['refId']}", target
    for annotation in dashboard["annotations"].get("list", []):
        yield f"{dashboard['uid']}: {annotation['name']}", annotation


def filled(dashboard, expression, run):
    """The expression as Grafana would send it, with All chosen wherever that is offered."""
    values = {variable["name"]: variable.get("allValue") for variable in dashboard["templating"]["list"]}
    values |= {"__rate_interval": "10s", "__range": "1h"} | ({"run": run} if "run" in values else {})
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], expression.replace("${run:raw}", "$run"))


def expression_of(uid, title, run, place=0):
    [panel] = [one for one in panels(DASHBOARDS[uid]) if one["title"] == title]
    return filled(DASHBOARDS[uid], panel["targets"][place]["expr"], run)
