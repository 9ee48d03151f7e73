"""Plain noisy runs, for a test to plant one fault in."""

import numpy as np

from gradlens_otel.catalog import FIELDS, FIGURES
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.records import Layers, Sample

NAMES = ("embed", "blocks.0", "blocks.1", "head")


def layers(*values, names=NAMES):
    return Layers(names, np.array(values, dtype=float))


def healthy(steps=800, *, live=False, seed=0):
    """A loss that falls from 6 to about 2, with a gradient norm near 1. Sample `n` is step `n + 1`."""
    rng = np.random.default_rng(seed)
    samples = []
    for step in range(1, steps + 1):
        loss = (2 + 4 / (1 + step / 30)) * rng.lognormal(0, 0.02)
        norms = rng.lognormal(0, 0.1, len(NAMES)) / 2
        sample = Sample(step, loss, float(np.linalg.norm(norms)), 1e-3, 0.5)
        if live:
            sample.time, sample.gradients, sample.gradient_cosine = step / 2, Layers(NAMES, norms), 0.0
        samples.append(sample)
    return samples


def during(samples, first, last=None):
    return samples[first - 1 : last]


def scale(samples, figure, factor):
    """`factor` is one number, or one for each sample."""
    for sample, by in zip(samples, np.broadcast_to(factor, len(samples)).tolist(), strict=True):
        setattr(sample, figure, getattr(sample, figure) * by)


def scale_layers(samples, *factors):
    for sample in samples:
        sample.gradients = Layers(NAMES, sample.gradients.values * factors)
        sample.gradient_norm = float(np.linalg.norm(sample.gradients.values))


def assign(samples, **figures):
    for sample in samples:
        for figure, value in figures.items():
            if figure in FIELDS and figure != "gradient_norm":
                sample.layers[figure] = value
            elif figure in FIGURES and not FIGURES[figure].attribute:
                sample.figures |= {} if value is None else {figure: value}
            else:
                setattr(sample, figure, value)


def judged(samples, detection=None, **overrides):
    detection = detection or Detection(overrides)
    for sample in samples:
        detection.observe(sample)
    return detection.incidents()


def serious(samples, detection=None, **overrides):
    return [incident for incident in judged(samples, detection, **overrides) if incident.severity != "info"]


def only(samples, kind, severity, **overrides):
    """The run's one incident above info."""
    found = serious(samples, **overrides)
    assert [(incident.kind, incident.severity) for incident in found] == [(kind, severity)], found
    return found[0]
