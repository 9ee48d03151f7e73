"""The kinds of incident, and the states of a run."""

from typing import Literal, get_args

Kind = Literal[
    "exploding_gradients",
    "vanishing_gradients",
    "oscillating_gradients",
    "nonfinite",
    "loss_divergence",
    "loss_collapse",
    "loss_plateau",
    "spike",
    "dead_units",
    "not_learning",
    "slowdown",
    "stall",
    "memory_growth",
    "bad_resume",
]
Severity = Literal["info", "warning", "critical"]
State = Literal["running", "finished", "stopped", "failed"]
Level = Literal["healthy", "recovered", "unknown", "warning", "critical"]  # of a verdict

KINDS: tuple[Kind, ...] = get_args(Kind)
BLOW_UPS: tuple[Kind, ...] = ("exploding_gradients", "loss_divergence", "nonfinite")  # harm the weights
OF_THE_PROCESS: tuple[Kind, ...] = ("stall", "slowdown", "memory_growth")  # say nothing of the model
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # mildest first
STATES: tuple[State, ...] = get_args(State)
LEVELS: tuple[Level, ...] = get_args(Level)  # best first
