"""Generated runs that look alarming and are fine. Each seed draws other sizes, speeds and noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gradlens_otel.records import Floats, Sample


@dataclass
class Run:
    """A plain run, which each kind then bends."""

    rng: np.random.Generator
    steps: Floats
    trend: Floats  # of the loss
    noise: Floats  # of the loss, in log space
    gradient: Floats  # its trend
    gradient_noise: Floats
    rate: Floats
    offset: float = 0.0
    logs_rate: bool = True

    def normal(self) -> Floats:
        return self.rng.standard_normal(len(self.steps))

    def between(self, least: float, most: float) -> float:
        """Uniform in log space."""
        return float(np.exp(self.rng.uniform(np.log(least), np.log(most))))

    def lagged(self, values: Floats, steps: float) -> Floats:
        """`values`, as followed by something that takes `steps` to respond."""
        kernel = np.exp(-np.arange(int(5 * steps) + 1) / steps)
        padded = np.concatenate([np.full(len(kernel) - 1, values[0]), values])
        return np.convolve(padded, kernel / kernel.sum(), "valid")


def heavy_tails(run: Run) -> None:
    """Student's t with 2 to 4 degrees of freedom, in log space: lone values of 100x and more."""
    shock = np.clip(run.rng.standard_t(run.between(2, 4), len(run.steps)), -6, 30)
    run.noise = run.between(0.03, 0.2) * shock
    run.gradient_noise = run.between(0.1, 0.5) * shock + 0.2 * run.normal()


def two_humps(run: Run) -> None:
    """5% to 90% of batches have a loss 1.3x to 3x that of the rest, as with mixup. The rest pull ahead."""
    upper = run.rng.random(len(run.steps)) < run.rng.uniform(0.05, 0.9)
    parted = 1 - np.exp(-run.steps / run.between(1, 3000))
    run.noise -= ~upper * parted * np.log(run.between(1.3, 3))
    run.gradient_noise += upper * parted * np.log(run.between(1, 3))


def warm_up(run: Run) -> None:
    """The rate rises from zero for up to 5,000 steps. The loss waits, and gradients grow 2x to 10x."""
    run.rate *= (ramp := np.minimum(run.steps / run.between(100, 5000), 1))
    run.trend = np.interp(np.cumsum(ramp**2), run.steps, run.trend)
    run.gradient = run.gradient[-1] * run.between(2, 10) ** ramp


def cosine_restarts(run: Run) -> None:
    """At each restart the loss goes up within a few steps: 10-100%, or 10-25% where no rate is logged."""
    period = run.between(200, 10_000)
    run.rate *= (cycle := (1 + np.cos(np.pi * (run.steps % period) / period)) / 2)
    heat = run.lagged(cycle, run.between(1, 20))
    run.trend *= 1 + heat * run.between(0.1, 1 if run.logs_rate else 0.25)
    run.gradient *= run.between(0.5, 4) ** heat


def rate_drop(run: Run) -> None:
    """Three tenfold drops. After each the loss falls by 10-50%, and gradients halve or double."""
    for share in (0.3, 0.6, 0.9):
        after = run.steps > share * len(run.steps)
        run.rate *= 0.1**after
        response = run.lagged(after.astype(float), run.between(3, 100))
        run.trend *= (1 - run.between(0.1, 0.5)) ** response
        run.gradient *= run.between(0.5, 2) ** response


def batch_ramp(run: Run) -> None:
    """The batch doubles six times. Noise and gradients shrink with its root."""
    batch = 2 ** np.minimum(run.steps // (len(run.steps) * run.between(0.01, 0.15)), 6)
    run.noise *= 3 / np.sqrt(batch)
    run.gradient /= np.sqrt(batch)


def negative_loss(run: Run) -> None:
    """A log-likelihood, which crosses zero, ends near it, or is below it throughout."""
    run.offset = -float(run.rng.choice([run.trend[-1], run.trend[len(run.steps) // 20], 2 * run.trend[0]]))


def near_zero(run: Run) -> None:
    """The loss falls to between 1e-7 and 1e-3 of its start, and gets noisier by ratio as it does."""
    fallen = 1 - np.exp(-run.steps / run.between(100, len(run.steps) / 3))
    share = run.between(1e-7, 1e-3) ** fallen
    run.trend = run.trend[0] * share
    wander = run.lagged(run.normal(), 10) * np.sqrt(20)
    shock = fallen * run.between(0.3, 1.5) * (run.normal() + wander / 2)
    run.noise += shock
    run.gradient *= share ** run.rng.uniform(0.5, 1)
    run.gradient_noise += shock


KINDS: dict[str, Callable[[Run], None]] = {
    "heavy-tailed noise": heavy_tails,
    "two-humped loss": two_humps,
    "warm-up": warm_up,
    "cosine restarts": cosine_restarts,
    "learning-rate drop": rate_drop,
    "batch-size ramp": batch_ramp,
    "negative loss": negative_loss,
    "loss near zero": near_zero,
}


def generate(kind: str, steps: int, seed: int) -> Iterator[Sample]:
    """Odd seeds log no learning rate, as many real logs do not."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    at = np.arange(1.0, steps + 1)
    run = Run(rng, at, at, at, at, at, np.full(steps, 1e-3), logs_rate=seed % 2 == 0)
    early = (1 + at / run.between(20, 1000)) ** -run.between(0.3, 1)
    run.trend = run.between(0.3, 3) * (1 + run.between(1, 10) * early)
    run.noise = run.between(0.01, 0.1) * run.normal()
    run.gradient = run.between(0.03, 4) * (1 + run.between(0.1, 10) * early)
    run.gradient_noise = run.between(0.05, 0.4) * run.normal()
    KINDS[kind](run)
    losses = run.trend * np.exp(run.noise) + run.offset
    norms = run.gradient * np.exp(run.gradient_noise)
    rates = run.rate.tolist() if run.logs_rate else [None] * steps
    return map(Sample, range(1, steps + 1), losses.tolist(), norms.tolist(), rates)
