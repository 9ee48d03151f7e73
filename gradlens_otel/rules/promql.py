"""Expressions that the rules and the dashboards share, so that they never disagree."""

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric

# An alert's identity holds nothing that changes while it lasts, such as a rank or a layer: it would page anew.
RUN = "run, namespace"


def select(metric: Metric | str, selector: str, *matchers: str) -> str:
    inside = ",".join(filter(None, [*matchers, selector]))
    return f"{metric}{{{inside}}}" if inside else str(metric)


def frozen_runs(selector: str, seconds: int) -> str:
    """Samples still arrive, but the heartbeat in them is old. When none arrive, the run counts as dead."""
    heartbeat = select(catalog.HEARTBEAT, selector)
    running = select(catalog.RUN_STATE, selector, 'state="running"')
    return (
        f"group by ({RUN}) (\n"
        f"  timestamp({heartbeat}) - {heartbeat} > {seconds}\n"
        f"  and ignoring (state) {running} == 1\n"
        ")"
    )


def dead_runs(selector: str, window: str) -> str:
    """A process last said running or failed, its rank is not running now, and no later one took over."""

    def last(metric: Metric, *matchers: str) -> str:
        return f"last_over_time({select(metric, selector, *matchers)}[{window}])"

    not_ended = last(catalog.RUN_STATE, 'state=~"running|failed"')
    running = select(catalog.RUN_STATE, selector, 'state="running"')
    return (
        f"group by ({RUN}) (\n"
        f"  {not_ended} == 1\n"
        f"  unless on ({RUN}, rank) {running} == 1\n"
        "  unless ignoring (state) (\n"
        f"    {last(catalog.HEARTBEAT)}\n"
        f"    < on ({RUN}) group_left () max by ({RUN}) ({last(catalog.RUN_START)})\n"
        "  )\n"
        ")"
    )
