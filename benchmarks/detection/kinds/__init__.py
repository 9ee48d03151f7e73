"""Real small runs of many kinds of training, healthy and with a planted fault."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.detection.kinds import frameworks, generative, policies, supervised
from benchmarks.detection.kinds.trial import TRAININGS, Trial
from gradlens_otel.records import Incident

__all__ = ["TRAININGS", "frameworks", "generative", "outcomes", "policies", "supervised"]

_SIGNS = {"exploding_gradients", "loss_divergence", "nonfinite", "objective_decline", "overfitting"}


class Outcome(NamedTuple):
    trial: Trial
    incidents: list[Incident]  # above info, but for slowdowns, which a busy machine really has

    @property
    def caught(self) -> bool:
        """Only a sign of that kind of harm counts, and only after the fault. NaN must page."""
        signs = {"nonfinite"} if self.trial.fault == "nan" else _SIGNS
        return any(one.kind in signs and one.detected_step >= self.trial.onset for one in self.incidents)


def outcomes(kind: str, seeds: range, healthy: bool) -> Iterator[Outcome]:
    """The seeds take the kind's faults in turn."""
    train, faults = TRAININGS[kind]
    torch.set_num_threads(1)
    logging.getLogger("gradlens_otel").setLevel(logging.CRITICAL + 1)
    for seed in seeds:
        trial = Trial(seed, None if healthy else faults[seed % len(faults)])
        silent = contextlib.redirect_stdout(io.StringIO())
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), trial, silent:
            incidents = train(trial)
        yield Outcome(trial, [one for one in incidents if one.severity != "info" and one.kind != "slowdown"])
