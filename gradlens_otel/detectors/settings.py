"""The detectors by kind, and the checking of the `detectors` setting."""

from collections.abc import Mapping
from typing import Any

from gradlens_otel.bounds import shown
from gradlens_otel.catalog import Kind
from gradlens_otel.config import SettingError, known
from gradlens_otel.detectors.kinds.attention_growth import AttentionGrowth
from gradlens_otel.detectors.kinds.bad_resume import BadResume
from gradlens_otel.detectors.kinds.collapse import Collapse
from gradlens_otel.detectors.kinds.crash_loop import CrashLoop
from gradlens_otel.detectors.kinds.dead_units import DeadUnits
from gradlens_otel.detectors.kinds.divergence import Divergence
from gradlens_otel.detectors.kinds.exploding import Exploding
from gradlens_otel.detectors.kinds.limit_crossed import LimitCrossed
from gradlens_otel.detectors.kinds.memory_growth import MemoryGrowth
from gradlens_otel.detectors.kinds.nonfinite import NonFinite
from gradlens_otel.detectors.kinds.not_learning import NotLearning
from gradlens_otel.detectors.kinds.objective import ObjectiveDecline, Overfitting
from gradlens_otel.detectors.kinds.oscillating import Oscillating
from gradlens_otel.detectors.kinds.plateau import Plateau
from gradlens_otel.detectors.kinds.protection import Protection, ProtectionTrouble
from gradlens_otel.detectors.kinds.replica_drift import ReplicaDrift
from gradlens_otel.detectors.kinds.router_collapse import RouterCollapse
from gradlens_otel.detectors.kinds.setup_mistake import SetupMistake
from gradlens_otel.detectors.kinds.slowdown import Slowdown
from gradlens_otel.detectors.kinds.spike import Spike
from gradlens_otel.detectors.kinds.stall import Stall
from gradlens_otel.detectors.kinds.vanishing import Vanishing

# Causes come before their effects: of two that open in one step, the first is the one reported.
DETECTORS: dict[Kind, type[Any]] = {
    "bad_resume": BadResume,
    "exploding_gradients": Exploding,
    "loss_divergence": Divergence,
    "nonfinite": NonFinite,
    "replica_drift": ReplicaDrift,
    "setup_mistake": SetupMistake,
    "dead_units": DeadUnits,
    "vanishing_gradients": Vanishing,
    "not_learning": NotLearning,
    "oscillating_gradients": Oscillating,
    "loss_collapse": Collapse,
    "loss_plateau": Plateau,
    "overfitting": Overfitting,
    "objective_decline": ObjectiveDecline,
    "limit_crossed": LimitCrossed,
    "attention_growth": AttentionGrowth,
    "router_collapse": RouterCollapse,
    "protection": Protection,
    "protection_trouble": ProtectionTrouble,
    "spike": Spike,
    "slowdown": Slowdown,
    "memory_growth": MemoryGrowth,
    "crash_loop": CrashLoop,
    "stall": Stall,
}


def thresholds(
    overrides: Mapping[str, Any], stall_after: float | None = None
) -> dict[Kind, dict[str, float]]:
    """The detectors that are on, each with the thresholds that the user changed."""
    for kind in overrides:
        known(kind, DETECTORS, "detectors: there is no detector")
    switches = {kind: overrides.get(kind, True) for kind in DETECTORS}
    chosen = {kind: _checked(kind, given) for kind, given in switches.items() if given is not False}
    if stall_after is not None and "stall" in chosen:
        chosen["stall"]["fixed"] = stall_after
    return chosen


def _checked(kind: Kind, given: object) -> dict[str, float]:
    if given is True:
        return {}
    if not isinstance(given, Mapping):
        need = "true, false or a table of thresholds"
        raise SettingError(f"detectors: {kind} must be {need}, not {shown(given)}.")
    from gradlens_otel.validation import checked_thresholds

    return checked_thresholds(kind, DETECTORS[kind], given)
