"""The alert of each kind of incident. A spike is only ever recorded, so it has none."""

from typing import Literal, NamedTuple

from gradlens_otel.catalog import Kind, Severity


class IncidentAlert(NamedTuple):
    name: str
    severities: tuple[Severity, ...]  # those that its incidents can have above info, gravest first
    summary: str
    dashboard: Literal["run", "layers", "ranks"] = "run"  # the one that it links to


_CRITICAL: tuple[Severity, ...] = ("critical",)
_WARNING: tuple[Severity, ...] = ("warning",)

INCIDENT_ALERTS: dict[Kind, IncidentAlert] = {
    "exploding_gradients": IncidentAlert(
        "GradlensExplodingGradients", _CRITICAL, "Gradients have grown far past their usual size."
    ),
    "nonfinite": IncidentAlert("GradlensNonFinite", _CRITICAL, "Training has produced NaN or infinity."),
    "loss_divergence": IncidentAlert(
        "GradlensLossDivergence", _CRITICAL, "The loss has risen and is staying high."
    ),
    "stall": IncidentAlert("GradlensRunStalled", _CRITICAL, "A run is alive but makes no progress.", "ranks"),
    "bad_resume": IncidentAlert(
        "GradlensBadResume", _CRITICAL, "A resumed run does not continue where it left off."
    ),
    "vanishing_gradients": IncidentAlert(
        "GradlensVanishingGradients", _WARNING, "Gradients are too small for some layers to learn.", "layers"
    ),
    "oscillating_gradients": IncidentAlert(
        "GradlensOscillatingGradients", _WARNING, "Gradients reverse direction from step to step."
    ),
    "loss_collapse": IncidentAlert("GradlensLossCollapse", _WARNING, "The loss has fallen implausibly fast."),
    "loss_plateau": IncidentAlert("GradlensLossPlateau", _WARNING, "The loss has stopped improving."),
    "dead_units": IncidentAlert("GradlensDeadUnits", _WARNING, "Many units of a layer never fire.", "layers"),
    "not_learning": IncidentAlert(
        "GradlensNotLearning", _WARNING, "A trainable layer gets no gradient or no update.", "layers"
    ),
    "slowdown": IncidentAlert(
        "GradlensSlowdown", _WARNING, "Steps have become slower and stayed so.", "ranks"
    ),
    "memory_growth": IncidentAlert("GradlensMemoryGrowth", _WARNING, "Memory use keeps growing.", "ranks"),
}
