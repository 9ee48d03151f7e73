"""What promtool is told to expect."""

from urllib.parse import urlencode

import yaml

from gradlens_otel.catalog import KINDS
from tests.support.stack import SHIPPED_RULES

SUMMARIES = {
    rule["alert"]: rule["annotations"]["summary"]
    for rule in yaml.safe_load(SHIPPED_RULES.read_text())["groups"][0]["rules"]
}
DASHBOARDS = {kind.alert: kind.dashboard for kind in KINDS.values()} | {
    "GradlensRunDied": "run",
    "GradlensCheckpointOverdue": "run",
    "GradlensMFUDropped": "run",
    "GradlensRanksMissing": "ranks",
    "GradlensStraggler": "ranks",
    "GradlensMonitorFailing": "ranks",
    "GradlensTargetUnreachable": "fleet",
}
EXPLODING = "exploding_gradients"


def firing(minute, name, description, **labels):
    runbook = f"docs/runbook.md#{name.lower()}"
    annotations = {"summary": SUMMARIES[name], "description": description, "runbook_url": runbook}
    variables = urlencode({f"var-{key}": labels[key] for key in ("run", "namespace") if key in labels})
    annotations["dashboard_url"] = f"http://localhost:3000/d/gradlens-{DASHBOARDS[name]}?{variables}".rstrip(
        "?"
    )
    alerts = [{"exp_labels": labels, "exp_annotations": annotations}]
    return {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": alerts}


def count(minute, number):
    """That many alerts are firing, of whatever name."""
    expression = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    return {"eval_time": f"{minute}m", "expr": expression, "exp_samples": [{"labels": "{}", "value": number}]}


def silent(*minutes):
    return [count(minute, 0) for minute in minutes]


def died(minute, step=1000, more=""):
    text = f"Run a crashed, was killed or cannot be reached, last seen at step {step}, and has not come back."
    return firing(minute, "GradlensRunDied", text + more, run="a", severity="critical")


def exploding(minute, text="Run a, from step 1234567, in layer blocks.7. It hurts.", **labels):
    labels = {"run": "a", "kind": EXPLODING, "severity": "critical"} | labels
    return firing(minute, "GradlensExplodingGradients", text, **labels)
