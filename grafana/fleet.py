"""Every run at a glance."""

from gradlens_otel import catalog
from gradlens_otel.rules.promql import RUN
from grafana.frame import Board
from grafana.panels import Column, Panel, graph, table
from grafana.queries import every_run as of

_RUNNING = of(catalog.RUN_STATE, 'state="running"')
_ABOVE_INFO = of(catalog.INCIDENT_ACTIVE, 'severity!="info"')
_STEPS = f"max by ({RUN}) ({of.rate(catalog.STEPS)})"
_TOKENS = f"sum by ({RUN}) ({of.rate(catalog.TOKENS)})"
_LOSS = f"avg by ({RUN}) ({of(catalog.LOSS)})"
_TIME_LEFT = f"max by ({RUN}) ({of(catalog.PLANNED_STEPS)} - {of(catalog.STEP)}) / ({_STEPS} > 0)"
_OPEN = f"sum by ({RUN}) (max by ({RUN}, kind) ({_ABOVE_INFO}))"


def _lost(title: str, labels: tuple[str, ...], width: int) -> Panel:
    reasons = {"Stalls": "stall", "Restarts": "restart", "Ruined": "ruined", "All": ".+"}
    return table(
        title,
        "Since each run of this time range first started, with one accelerator for each rank. The team is the label "
        "of that name. Bad: many hours.",
        labels,
        {
            name: Column(of.lost_hours(", ".join(labels), reason), decimals=1, sorts=name == "All")
            for name, reason in reasons.items()
        },
        width=width,
    )


FLEET = Board(
    "Fleet",
    "Every run that was seen in the time range. A run's name opens its own dashboard.",
    {
        "Now": [
            table(
                "Runs",
                "The worst come first. Bad: Dead (crashed or killed), Frozen, Critical, fewer ranks than were "
                "started, or a running job with no loss, which means NaN or infinity.",
                ("run", "namespace", "job"),
                {
                    "Status": Column(of.status()),
                    "Incidents": Column(_OPEN),
                    "Step": Column(of.step(), "locale"),
                    "Since step": Column(of.since_last_step(), "s"),
                    "Loss": Column(_LOSS),
                    "Objective": Column(f"avg by ({RUN}) ({of(catalog.OBJECTIVE)})"),
                    "Steps/s": Column(_STEPS, "short"),
                    "Tokens/s": Column(_TOKENS, "short"),
                    "Ranks": Column(f"sum by ({RUN}) ({_RUNNING})"),
                    "Started": Column(f"max by ({RUN}) ({of(catalog.WORLD_SIZE)})"),
                    "Time left": Column(_TIME_LEFT, "s"),
                },
                height=10,
            ),
            table(
                "Open incidents",
                "Each as the rank that had it first tells it. Bad: any row that is critical.",
                ("run", "namespace", "job", "severity", "kind", "layer", "cause", "message"),
                {
                    "From step": Column(
                        of.incidents(f"{RUN}, severity, kind, layer, cause, message"), "locale"
                    )
                },
                empty="None",
            ),
            table(
                "Incident history",
                "Those of this time range, newest first. Bad: many runs at one time, which points to the cluster.",
                ("run", "namespace", "job", "severity", "kind", "layer", "step"),
                {
                    "Detected": Column(
                        of.history(f"{RUN}, severity, kind, layer, step"), "dateTimeAsIso", sorts=True
                    )
                },
                empty="None",
            ),
        ],
        "Accelerator-hours lost": [
            _lost("By run", ("run", "namespace", "job", "team"), 15),
            _lost("By team", ("team",), 9),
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
