"""A token bucket of CPU time."""

import math
import time


class Budget:
    """A `share` of one core, of which `burst` seconds may be spent ahead. No debt lasts past `longest_wait`."""

    def __init__(self, share: float, burst: float, longest_wait: float = math.inf) -> None:
        self._share, self._burst, self._longest_wait = share, burst, longest_wait
        self._affordable = -math.inf

    def spend(self, seconds: float) -> None:
        now = time.monotonic()
        paid_until = max(self._affordable, now - self._burst / self._share)
        self._affordable = min(paid_until + seconds / self._share, now + self._longest_wait)

    def wait(self) -> float:
        """The seconds until more work is within the share."""
        return max(0.0, self._affordable - time.monotonic())
