"""Decides the kind of training. Everything else only gathers evidence."""

from gradlens_otel.catalog import Training
from gradlens_otel.records import LoopEvidence


def classify(setting: Training | None, loop: LoopEvidence, named: Training | None) -> Training:
    """The first piece of evidence decides. `named` is what the metrics' names suggest, and comes last."""
    if (stated := setting or loop.declared) is not None:
        return stated
    if "policy" in loop.losses or "values" in loop.losses:
        return "reinforcement"
    if "labels" in loop.losses and not loop.optimizers_alternate:
        return "supervised"
    if loop.environment:
        return "reinforcement"
    if loop.optimizers_alternate:  # as an actor's and a critic's do too
        return named or "adversarial"
    if loop.losses == {"distance"}:
        return "supervised"
    return named or "supervised"
