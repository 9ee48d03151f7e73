"""The test for a figure that may rightly grow a hundredfold, as a policy's loss and gradients do with its return."""

import math

from gradlens_otel.detectors.baselines.series import RunningLevels

_LEAST = 1.0  # rewards are of this order, and a run that has seen none yet has figures near 0
_FIRST_VALUES = 3


def runaway_limit(sizes: RunningLevels, leap: float, growth: float, least: float = _LEAST) -> float:
    """`leap` times the highest that was ever usual, or `growth` times the start if that is less."""
    if not sizes.version:
        return math.inf if not sizes.values else growth * max(_LEAST, *sizes.values[:_FIRST_VALUES])
    return min(leap * max(least, sizes.highest_high), growth * max(_LEAST, sizes.start))
