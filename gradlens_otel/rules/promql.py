"""Expressions that the rules and the dashboards share, so that they never disagree."""

from functools import partial

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric

RUN = "run, namespace, job"  # what tells two runs apart

# An alert holds no label that changes while it lasts, such as a rank or a layer: it would page anew.
_OF_THE_MONITOR = ("rank", "instance", "state", "severity", "reason")
_OF_THE_OPERATOR = ("pod", "container", "endpoint", "node", "exported_instance")  # Prometheus's
_OF_OTLP = ("service_instance_id", "otel_scope_name", "otel_scope_version")
_OF_A_JOB = ("controller_uid", "job_name")  # which Kubernetes puts on its pods, also with a prefix
_PREFIXED = tuple(f"batch_kubernetes_io_{name}" for name in (*_OF_A_JOB, "job_completion_index"))
_OF_A_PROCESS = (*_OF_THE_MONITOR, *_OF_THE_OPERATOR, *_OF_OTLP, *_OF_A_JOB, *_PREFIXED)

CLOCK = "gradlens:rules:evaluated"
OUTAGE = "gradlens:rules:outage_start"


def select(metric: Metric | str, selector: str, *matchers: str) -> str:
    inside = ",".join(filter(None, [*matchers, selector]))
    return f"{metric}{{{inside}}}" if inside else str(metric)


def last_seen(selector: str, window: str, metric: Metric, *matchers: str) -> str:
    return f"last_over_time({select(metric, selector, *matchers)}[{window}])"


def one_per_run(series: str, *more: str) -> str:
    """The highest of each run's series, with every label that it has but its process's: a team's, for one."""
    dropped = ", ".join(label for label in _OF_A_PROCESS if label not in more)
    return f"topk by ({', '.join((RUN, *more))}) (1, max without ({dropped}) ({series}))"


def labelled(expression: str, selector: str, *more: str) -> str:
    """`expression`, which is by run and `more`, for the runs that are running, with their other labels."""
    running = select(catalog.RUN_STATE, selector, 'state="running"')
    return f"({expression})\n* on ({', '.join((RUN, *more))}) group_right () {one_per_run(f'{running} == 1', *more)}"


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


def unseen_ends(selector: str, window: str) -> str:
    """Runs whose last sign of life came as Prometheus went down."""
    first = 'rank="0"'
    heartbeat = f"max by ({RUN}) (last_over_time({select(catalog.HEARTBEAT, selector, first)}[{window}]))"
    return f"abs({heartbeat} - on () group_left () max(last_over_time({OUTAGE}[{window}]))) < 45"


def rarely_scraped(selector: str, window: str) -> str:
    """Runs whose launcher may kill them, after a stop, before this Prometheus comes again."""
    said = select(catalog.COLLECTOR_UP, selector, 'reason="rare_scrapes"')
    gaps = f"idelta({select(catalog.HEARTBEAT, selector)}[{window}])"
    return f"(group by ({RUN}) (last_over_time({said}[{window}])) and on ({RUN}) {gaps} > 30)"


def crash_loops(selector: str, window: str, recent: str) -> str:
    """Three restarts that began at the step at which the one before did, the last lately, and no good end.

    Rank 0 stands for the run. Its address may change at each start, so its series are joined first.
    """

    def first(metric: Metric, *matchers: str) -> str:
        return select(metric, selector, 'rank="0"', *matchers)

    def changes(metric: Metric, span: str) -> str:
        seen = f"{first(metric)} or last_over_time({first(metric)}[15s])"  # a process may live for less
        return f"changes(max by ({RUN}) ({seen})[{span}:15s])"

    restarts, good = changes(catalog.RUN_START, window), first(catalog.RUN_STATE, 'state=~"finished|stopped"')
    failed = first(catalog.RUN_STATE, 'state="failed"')
    return (
        f"({restarts} - ({changes(catalog.FIRST_STEP, window)} or 0 * {restarts})) >= 3\n"
        f"and {changes(catalog.RUN_START, recent)} > 0\n"
        f"unless on ({RUN}) max_over_time({good}[{window}]) == 1\n"
        # A run that counts from 1 each time shows no progress, and here its stops may look like kills.
        f"unless on ({RUN}) (max by ({RUN}) (last_over_time({first(catalog.FIRST_STEP)}[{window}])) <= 1\n"
        f"  and on ({RUN}) {rarely_scraped(selector, window)}\n"
        f"  unless on ({RUN}) max_over_time({failed}[{window}]) == 1)"
    )


def dead_processes(selector: str, window: str, states: str) -> str:
    """A process last said one of `states`, its rank is not running now, and no later one took over."""

    last = partial(last_seen, selector, window)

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
