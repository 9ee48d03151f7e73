"""The kinds of incident, and the states of a run."""

from typing import Literal, NamedTuple, TypeAlias, get_args

Kind: TypeAlias = str  # the name of an `IncidentKind`
Severity = Literal["info", "warning", "critical"]
State = Literal["running", "finished", "stopped", "failed"]
Level = Literal["healthy", "recovered", "unknown", "warning", "critical"]  # of a verdict
Training = Literal["supervised", "reinforcement", "adversarial"]

SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # mildest first
STATES: tuple[State, ...] = get_args(State)
TRAININGS: tuple[Training, ...] = get_args(Training)
LEVELS: tuple[Level, ...] = get_args(Level)  # best first

# rise: a figure is far above its baseline. ruin: values are not finite. Both are blow-ups, of which one pages.
# harm: it spoils the weights in another way. learning: it does not, and waits while a blow-up is open.
# limit: the user's own, which waits for nothing. process: it says nothing of the model.
Nature = Literal["rise", "ruin", "harm", "learning", "limit", "process"]


class IncidentKind(NamedTuple):
    """All that the ledger, the verdict and the alerts know of a kind."""

    name: Kind
    alert: str = ""
    summary: str = ""
    nature: Nature = "learning"
    severities: tuple[Severity, ...] = ("warning",)  # of its alert, gravest first; none for a passing event
    dashboard: Literal["run", "layers", "ranks"] = "run"  # the one that its alert links to
    heading: str = ""  # if its name makes a poor one
    explained_by: tuple[Kind, ...] = ()  # it waits, unreported, while one of these is open
    own_past: bool = False  # its detector needs no shared baseline, so it carries on when those start again
    may_settle: bool = False  # if it lasts and does the loss no harm, it becomes the new baseline
    shows_after: int = 0  # steps after a restart, until which its detector's silence says nothing
    near_zero: bool = False  # its layer's gradient is taken apart, to see what shrinks it
    trainings: tuple[Training, ...] = TRAININGS  # those that it applies to

    @property
    def title(self) -> str:
        return self.heading or self.name.replace("_", " ").capitalize()


_PAGES: tuple[Severity, ...] = ("critical",)
_SUPERVISED: tuple[Training, ...] = ("supervised",)
_DECLARED = (
    IncidentKind(
        "exploding_gradients",
        "GradlensExplodingGradients",
        "Gradients have grown far past their usual size.",
        "rise",
        _PAGES,
        may_settle=True,
    ),
    IncidentKind(
        "nonfinite",
        "GradlensNonFinite",
        "Training has produced NaN or infinity.",
        "ruin",
        _PAGES,
        heading="NaN or infinity",
        own_past=True,
    ),
    IncidentKind(
        "loss_divergence", "GradlensLossDivergence", "The loss has risen and is staying high.", "rise", _PAGES
    ),
    IncidentKind(
        "stall", "GradlensRunStalled", "A run is alive but makes no progress.", "process", _PAGES, "ranks"
    ),
    IncidentKind(
        "crash_loop",
        "GradlensCrashLoop",
        "A run keeps failing and restarting without progress.",
        "process",
        _PAGES,
        shows_after=2,
        own_past=True,
    ),
    IncidentKind(
        "bad_resume",
        "GradlensBadResume",
        "A resumed run does not continue where it left off.",
        "harm",
        ("critical", "warning"),
        own_past=True,
    ),
    IncidentKind(
        "vanishing_gradients",
        "GradlensVanishingGradients",
        "Gradients are too small for some layers to learn.",
        dashboard="layers",
        explained_by=("dead_units",),
        near_zero=True,
    ),
    IncidentKind(
        "oscillating_gradients",
        "GradlensOscillatingGradients",
        "Gradients reverse direction from step to step.",
        trainings=_SUPERVISED,
    ),
    IncidentKind(
        "loss_collapse",
        "GradlensLossCollapse",
        "The loss has fallen implausibly fast.",
        trainings=_SUPERVISED,
    ),
    IncidentKind(
        "loss_plateau",
        "GradlensLossPlateau",
        "The loss has stopped improving.",
        explained_by=(
            "dead_units",
            "vanishing_gradients",
            "not_learning",
            "oscillating_gradients",
            "setup_mistake",
        ),
        trainings=_SUPERVISED,
    ),
    IncidentKind(
        "dead_units",
        "GradlensDeadUnits",
        "Many units of a layer never fire.",
        dashboard="layers",
        own_past=True,
        near_zero=True,
    ),
    IncidentKind(
        "not_learning",
        "GradlensNotLearning",
        "A trainable layer gets no gradient or no update.",
        dashboard="layers",
        explained_by=("dead_units", "vanishing_gradients"),
        own_past=True,
        near_zero=True,
    ),
    IncidentKind("setup_mistake", "GradlensSetupMistake", "The training loop has a mistake.", own_past=True),
    IncidentKind(
        "overfitting",
        "GradlensOverfitting",
        "The held-out loss rises while the training loss falls.",
        own_past=True,
        trainings=_SUPERVISED,
    ),
    IncidentKind(
        "objective_decline",
        "GradlensObjectiveDecline",
        "The objective has lost much of what it had gained.",
        explained_by=("overfitting",),
        own_past=True,
    ),
    IncidentKind(
        "limit_crossed",
        "GradlensLimitCrossed",
        "A metric is past a limit that was set for it.",
        "limit",
        ("critical", "warning"),
        own_past=True,
    ),
    IncidentKind(
        "replica_drift",
        "GradlensReplicaDrift",
        "Data-parallel replicas hold different weights.",
        dashboard="ranks",
        own_past=True,
    ),
    IncidentKind(
        "slowdown",
        "GradlensSlowdown",
        "Steps have become slower and stayed so.",
        "process",
        dashboard="ranks",
        own_past=True,
    ),
    IncidentKind(
        "memory_growth",
        "GradlensMemoryGrowth",
        "Memory use keeps growing.",
        "process",
        dashboard="ranks",
        own_past=True,
    ),
    IncidentKind(
        "attention_growth",
        "GradlensAttentionGrowth",
        "A layer's attention logits keep growing while its attention narrows.",
        dashboard="layers",
        own_past=True,
    ),
    IncidentKind(
        "router_collapse",
        "GradlensRouterCollapse",
        "A mixture of experts sends nearly all tokens to the same experts.",
        dashboard="layers",
        own_past=True,
    ),
    IncidentKind(
        "protection_trouble",
        "GradlensProtectionTrouble",
        "Protection keeps skipping or undoing updates, or has given up.",
        "process",
        heading="Trouble that protection does not end",
        own_past=True,
        shows_after=100,
    ),
    IncidentKind("spike", severities=()),
    IncidentKind("protection", nature="process", severities=(), own_past=True),
)
KINDS = {kind.name: kind for kind in _DECLARED}


def _of(*natures: Nature) -> tuple[Kind, ...]:
    return tuple(kind.name for kind in _DECLARED if kind.nature in natures)


RISES = _of("rise")
BLOW_UPS = _of("rise", "ruin")
HARMFUL = _of("rise", "ruin", "harm")  # while one of these is open, the weights are not worth keeping
OF_THE_PROCESS = _of("process")
