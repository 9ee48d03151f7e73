"""A figure that leaves its usual range: a streak, an incident, and its end."""

import math

from gradlens_otel.detectors.finding import Finding

GROSS = 10.0  # times the limit's distance from the usual value
_RELAPSE = 5  # calm values that one high value takes back


class Excursion:
    """Follows values above a limit. One value is noise, so both ends need several in a row."""

    def __init__(self) -> None:
        self.length = 0
        self.onset = 0
        self.gross = False  # some value of the streak was
        self.lowest = math.inf
        self.peak = -math.inf
        self.peak_step = 0
        self.finding: Finding | None = None
        self._limit = math.inf
        self._calm = 0

    def extend(self, value: float, step: int, gross: bool = False) -> None:
        if not self.length:
            self.onset, self.lowest, self.peak, self.gross = step, math.inf, -math.inf, False
        self.gross |= gross
        self.length += 1
        self.lowest = min(self.lowest, value)
        if value > self.peak:
            self.peak, self.peak_step = value, step

    def open(self, message: str, limit: float, layer: str | None = None, piling: bool = False) -> Finding:
        hint = "; each gradient is added to the last, so check that zero_grad() is called" if piling else ""
        self.finding = Finding("critical", self.onset, f"{message}{hint}.", layer, self.peak, self.peak_step)
        if piling:
            self.finding.clues["symptom"] = "piling"
        self._limit, self._calm, self.length = limit, 0, 0
        return self.finding

    def follow(self, value: float, step: int, recovery: int) -> Finding | None:
        """The open finding, until `recovery` values were under its limit."""
        if self.finding is not None:
            self.finding.worsen(value, step)
            self._calm = self._calm + 1 if value <= self._limit else max(0, self._calm - _RELAPSE)
            if self._calm >= recovery:
                self.finding = None
        return self.finding
