"""Real small runs of many kinds of training, healthy and with a planted fault."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.detection.kinds import frameworks, generative, policies, supervised
from benchmarks.detection.kinds.trial import TRAININGS, Trial
from gradlens_otel.records import Incident

__all__ = ["TRAININGS", "frameworks", "generative", "outcomes", "policies", "supervised"]


class Outcome(NamedTuple):
    trial: Trial
    incidents: list[Incident]  # above info, but for slowdowns, which a busy machine really has
    actions: int  # steps in which protection acted

    def is_caught(self, *severities: str) -> bool:
        """By an incident that came after the fault."""
        return any(
            one.severity in severities and one.detected_step >= self.trial.onset for one in self.incidents
        )


def outcomes(kind: str, seeds: range, healthy: bool) -> Iterator[Outcome]:
    """The seeds take the kind's faults in turn."""
    train, faults = TRAININGS[kind]
    for seed in seeds:
        trial = Trial(seed, None if healthy else faults[seed % len(faults)])
        silent = contextlib.redirect_stdout(io.StringIO())
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), trial, silent:
            incidents = train(trial)
        grave = [one for one in incidents if one.severity != "info" and one.kind != "slowdown"]
        yield Outcome(trial, grave, sum(one.kind == "protection" for one in incidents))
