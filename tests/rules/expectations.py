"""What promtool is told to expect."""

from urllib.parse import urlencode
from zlib import crc32

ALERTS = {  # the dashboard that each links to, and its summary
    "GradlensExplodingGradients": ("run", "Gradients have grown far past their usual size."),
    "GradlensNonFinite": ("run", "Training has produced NaN or infinity."),
    "GradlensLossDivergence": ("run", "The loss has risen and is staying high."),
    "GradlensRunStalled": ("ranks", "A run is alive but makes no progress."),
    "GradlensCrashLoop": ("run", "A run keeps failing and restarting without progress."),
    "GradlensEndUnseen": ("run", "A run has ended, and Prometheus could not see how."),
    "GradlensBadResume": ("run", "A resumed run does not continue where it left off."),
    "GradlensVanishingGradients": ("layers", "Gradients are too small for some layers to learn."),
    "GradlensOscillatingGradients": ("run", "Gradients reverse direction from step to step."),
    "GradlensLossCollapse": ("run", "The loss has fallen implausibly fast."),
    "GradlensLossPlateau": ("run", "The loss has stopped improving."),
    "GradlensDeadUnits": ("layers", "Many units of a layer never fire."),
    "GradlensNotLearning": ("layers", "A trainable layer gets no gradient or no update."),
    "GradlensSetupMistake": ("run", "The training loop has a mistake."),
    "GradlensOverfitting": ("run", "The held-out loss rises while the training loss falls."),
    "GradlensObjectiveDecline": ("run", "The objective has lost much of what it had gained."),
    "GradlensLimitCrossed": ("run", "A metric is past a limit that was set for it."),
    "GradlensReplicaDrift": ("ranks", "Data-parallel replicas hold different weights."),
    "GradlensAttentionGrowth": (
        "layers",
        "A layer's attention logits keep growing while its attention narrows.",
    ),
    "GradlensRouterCollapse": ("layers", "A mixture of experts sends nearly all tokens to the same experts."),
    "GradlensProtectionTrouble": ("run", "Protection keeps skipping or undoing updates, or has given up."),
    "GradlensSlowdown": ("ranks", "Steps have become slower and stayed so."),
    "GradlensMemoryGrowth": ("ranks", "Memory use keeps growing."),
    "GradlensRunDied": ("run", "A run ended without finishing and has not restarted."),
    "GradlensRanksMissing": ("ranks", "Some ranks of a run report, and others do not."),
    "GradlensStraggler": ("ranks", "One rank keeps the others waiting."),
    "GradlensCheckpointOverdue": ("run", "A run has stopped saving checkpoints."),
    "GradlensMFUDropped": ("run", "A run uses its devices less well than before."),
    "GradlensMonitorFailing": ("ranks", "A part of the monitor has stopped working."),
    "GradlensTargetUnreachable": ("fleet", "Prometheus has never reached a training target."),
}
EXPLODING = "exploding_gradients"


def firing(minute, name, description, *, since=None, **labels):
    """Its dashboard opens from the minute `since`, or else an hour back."""
    dashboard, summary = ALERTS[name]
    runbook = f"http://localhost:3000/d/gradlens-runbook?viewPanel={crc32(name.encode()) % 10**6}"
    annotations = {"summary": summary, "description": description, "runbook_url": runbook}
    annotations["dashboard_url"] = f"http://localhost:3000/d/gradlens-{dashboard}"
    if dashboard != "fleet":
        variables = {f"var-{key}": labels[key] for key in ("run", "namespace", "job") if key in labels}
        span = {"from": round(60_000 * (minute - 60 if since is None else since)), "to": "now"}
        annotations["dashboard_url"] += f"?{urlencode(variables | span)}"
    alerts = [{"exp_labels": labels, "exp_annotations": annotations}]
    return {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": alerts}


def count(minute, number):
    """That many alerts are firing, of whatever name."""
    expression = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    return {"eval_time": f"{minute}m", "expr": expression, "exp_samples": [{"labels": "{}", "value": number}]}


def silent(*minutes):
    return [count(minute, 0) for minute in minutes]


def died(minute, step=1000, more="", last_seen=10, host=" on n0", **labels):
    """Its dashboard opens half an hour before the last heartbeat, which is a second after that minute."""
    text = f"Run a{host} crashed, was killed or cannot be reached, last seen at step {step}, and has not come back."
    since = last_seen - 30 + 1 / 60
    return firing(minute, "GradlensRunDied", text + more, since=since, run="a", severity="critical", **labels)


def exploding(minute, text="Run a, from step 1234567, in layer blocks.7. It hurts.", **labels):
    labels = {"run": "a", "kind": EXPLODING, "severity": "critical"} | labels
    return firing(minute, "GradlensExplodingGradients", text, **labels)
