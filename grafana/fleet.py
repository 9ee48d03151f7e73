"""Every run at a glance."""

from gradlens_otel import catalog
from gradlens_otel.rules.promql import RUN
from grafana.frame import Board
from grafana.panels import Column, graph, table
from grafana.queries import every_run as of

_RUNNING = of(catalog.RUN_STATE, 'state="running"')
_ABOVE_INFO = of(catalog.INCIDENT_ACTIVE, 'severity!="info"')
_STEPS = f"max by ({RUN}) ({of.rate(catalog.STEPS)})"
_TOKENS = f"sum by ({RUN}) ({of.rate(catalog.TOKENS)})"
_LOSS = f"avg by ({RUN}) ({of(catalog.LOSS)})"
_TIME_LEFT = f"max by ({RUN}) ({of(catalog.PLANNED_STEPS)} - {of(catalog.STEP)}) / ({_STEPS} > 0)"
_OPEN = f"sum by ({RUN}) (max by ({RUN}, kind) ({_ABOVE_INFO}))"

FLEET = Board(
    "Fleet",
    "Every run that was seen in the time range. A run's name opens its own dashboard.",
    {
        "Now": [
            table(
                "Runs",
                "The worst come first. Bad: Dead (crashed or killed), Frozen, Critical, fewer ranks than were "
                "started, or a running job with no loss, which means NaN or infinity.",
                ("run", "namespace"),
                {
                    "Status": Column(of.status()),
                    "Open incidents": Column(_OPEN),
                    "Step": Column(of.step(), "locale"),
                    "Since the last step": Column(of.since_last_step(), "s"),
                    "Loss": Column(_LOSS),
                    "Steps/s": Column(_STEPS, "short"),
                    "Tokens/s": Column(_TOKENS, "short"),
                    "Ranks running": Column(f"sum by ({RUN}) ({_RUNNING})"),
                    "Ranks started": Column(f"max by ({RUN}) ({of(catalog.WORLD_SIZE)})"),
                    "Time left": Column(_TIME_LEFT, "s"),
                },
                height=10,
            ),
            table(
                "Open incidents",
                "Each as the rank that had it first tells it. Bad: any row that is critical.",
                ("run", "namespace", "severity", "kind", "layer", "message"),
                {"Since step": Column(of.incidents(f"{RUN}, severity, kind, layer, message"), "locale")},
                empty="None",
            ),
        ],
        "Over time": [
            graph(
                "Progress",
                "The last logged step. Bad: a flat line is a stall, and a drop is work lost to a restart.",
                "short",
                {"{{run}}": f"max by ({RUN}) ({of(catalog.STEP)})"},
            ),
            graph(
                "Loss", "The mean over ranks. Bad: a rise that stays, or a gap.", "none", {"{{run}}": _LOSS}
            ),
            graph("Steps a second", "Bad: a fall that stays.", "short", {"{{run}}": _STEPS}, log=True),
            graph(
                "Tokens a second",
                "Over all ranks, for runs that pass tokens to log(). Bad: a fall that stays.",
                "short",
                {"{{run}}": _TOKENS},
            ),
        ],
    },
    one_run=False,
)
