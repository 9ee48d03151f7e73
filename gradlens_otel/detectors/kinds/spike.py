"""spike: the loss or the gradient norm leapt, and came straight back."""

import math
from dataclasses import dataclass

from gradlens_otel.detectors.baselines.excursion import Excursion
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Detector, Finding
from gradlens_otel.records import Sample

_OF_FALL = 0.01  # the least rise, as a share of how far the loss has fallen


@dataclass
class Spike(Detector):
    """Reported once it is over, since only then is it known to be a spike."""

    deviations: float = 8.0
    loss_rise: float = 0.1  # share of the usual loss
    gradient_factor: float = 3.0
    longest: int = 20  # steps; a longer rise is a new level

    def __post_init__(self) -> None:
        self._high = Excursion()
        self._versions = 0
        self._loss_limit = self._gradient_limit = math.inf
        self._figure = ""

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        losses, norms, high = past.losses, past.gradients, self._high
        if losses.version + norms.version != self._versions:
            self._versions = losses.version + norms.version
            if losses.version:
                rise = max(self.loss_rise * past.loss_size, _OF_FALL * past.progress)
                self._loss_limit = losses.median + max(rise, self.deviations * losses.deviation)
            if norms.median > 0:
                noise = norms.median + self.deviations * norms.deviation
                self._gradient_limit = max(self.gradient_factor * norms.median, noise)
        loss, norm = past.loss, past.gradient
        if loss is not None and loss > self._loss_limit:
            self._extend("loss", loss, sample.step)
        elif norm is not None and norm > self._gradient_limit:
            self._extend("gradient norm", norm, sample.step)
        elif high.length and (loss if self._figure == "loss" else norm) is not None:
            length, high.length = high.length, 0
            if length <= self.longest:
                usual = (losses if self._figure == "loss" else norms).median
                leap = f"from {usual:.4g} to {high.peak:.4g}"
                message = f"The {self._figure} spiked {leap} at step {high.peak_step:,}."
                return Finding("info", high.onset, message, None, high.peak, high.peak_step)
        return None

    def _extend(self, figure: str, value: float, step: int) -> None:
        if not self._high.length:
            self._figure = figure
        self._high.extend(value if figure == self._figure else -math.inf, step)
