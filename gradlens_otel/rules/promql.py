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
        f"  unless changes({heartbeat}[{seconds // 2 + 1}s]) > 0\n"  # it beats, by a clock that is behind
        ")"
    )


def dead_runs(selector: str, window: str) -> str:
    return f"group by ({RUN}) (\n{dead_processes(selector, window, 'running|failed')}\n)"


def dead_processes(selector: str, window: str, states: str) -> str:
    """A process last said one of `states`, its rank is not running now, and no later one took over."""

    def last(metric: Metric, *matchers: str) -> str:
        return f"last_over_time({select(metric, selector, *matchers)}[{window}])"

    said = last(catalog.RUN_STATE, f'state=~"{states}"')
    running = select(catalog.RUN_STATE, selector, 'state="running"')
    return (
        f"  {said} == 1\n"
        f"  unless on ({RUN}, rank) {running} == 1\n"
        "  unless ignoring (state) (\n"
        f"    {last(catalog.HEARTBEAT)}\n"
        f"    < on ({RUN}) group_left () max by ({RUN}) ({last(catalog.RUN_START)})\n"
        "  )"
    )


def missing_ranks(selector: str, window: str) -> str:
    """How many ranks of a running job neither run nor ended well. One that only rank 0 watches has none."""
    running = select(catalog.RUN_STATE, selector, 'state="running"') + " == 1"
    ended = dead_processes(selector, window, "finished|stopped")
    others = f"""last_over_time({select(catalog.RUN_START, selector, 'rank!="0"')}[{window}])"""
    return (
        f"min by ({RUN}) ({select(catalog.WORLD_SIZE, selector)} and ignoring (state) {running})\n"
        f"- count by ({RUN}) (group by ({RUN}, rank) (\n  {running} or\n{ended}\n)) > 0\n"
        f"and on ({RUN}) {others}"
    )


def lag(selector: str, window: str) -> str:
    """For each rank, the share of time by which it waits less than the others, beyond its declared phases."""

    def share(metric: Metric, *matchers: str) -> str:
        return f"sum by ({RUN}, rank) (rate({select(metric, selector, *matchers)}[{window}]))"

    waits, each = share(catalog.RANK_WAIT), f"on ({RUN}) group_left ()"
    declared = share(catalog.PHASE_TIME, 'phase!~"train|data"')
    return (
        f"(-{waits} + {each} sum by ({RUN}) ({waits}))\n"
        f"/ {each} (count by ({RUN}) ({waits}) - 1 > 0)\n"
        f"- {waits} - {declared}"
    )
