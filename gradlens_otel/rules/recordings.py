"""The recording rules: those that the alerts rest on, and each run's figures for a view of the fleet."""

from typing import Any

from gradlens_otel import catalog
from gradlens_otel.rules.options import RuleOptions
from gradlens_otel.rules.promql import CLOCK, OUTAGE, RUN, labelled, select

REACHED = "gradlens:target:reached"


def groups(options: RuleOptions) -> list[dict[str, Any]]:
    named = {"gradlens-targets": _of_prometheus(options), "gradlens-fleet": _of_runs(options)}
    return [
        {"name": name, "rules": [{"record": record, "expr": query} for record, query in rules.items()]}
        for name, rules in named.items()
    ]


def targets(options: RuleOptions) -> str:
    return f"({' or '.join(select('up', options.selector, target) for target in options.targets)})"


def _of_prometheus(options: RuleOptions) -> dict[str, str]:
    """The first feeds on itself. Looking back over days of `up` would take seconds for a thousand targets."""
    up, before = targets(options), f"last_over_time({REACHED}[{options.unreachable_window}])"
    clock = f"{CLOCK}[{options.died_window}]"
    return {
        REACHED: f"{up} == 1\nor {before} and {up}",
        # It has a value only at the first evaluation after a gap, which the clock then closes.
        OUTAGE: f"max(last_over_time({clock})) < time() - clamp_min(2.5 * max(idelta({clock})), 30)",
        CLOCK: "vector(time())",
    }


def _of_runs(options: RuleOptions) -> dict[str, str]:
    def of(metric: catalog.Metric, *matchers: str) -> str:
        return select(metric, options.selector, *matchers)

    figures = {
        "step": f"max by ({RUN}) ({of(catalog.STEP)})",
        "loss": f"avg by ({RUN}) ({of(catalog.LOSS)})",
        "steps:rate5m": f"max by ({RUN}) (rate({of(catalog.STEPS)}[5m]))",
        "tokens:rate5m": f"sum by ({RUN}) (rate({of(catalog.TOKENS)}[5m]))",
        "ranks_running": f"""sum by ({RUN}) ({of(catalog.RUN_STATE, 'state="running"')})""",
        "lost_rank_seconds": f"sum by ({RUN}) ({of(catalog.LOST_TIME)})",
    }
    return {f"gradlens:run:{name}": labelled(figure, options.selector) for name, figure in figures.items()}
