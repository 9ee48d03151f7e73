"""The alerts' texts: templates that look up the step, layer and rank, which must not be among the labels."""

import json
from functools import partial

from gradlens_otel import catalog
from gradlens_otel.catalog import BLOW_UPS, IncidentKind, Metric
from gradlens_otel.rules.options import RuleOptions
from gradlens_otel.rules.promql import dead_processes, last_seen, rarely_scraped, select

_FIRST = 'rank="0"'
_EXCEPTION = " The exception was {{ .Labels.exception }}{{ with .Labels.message }}: {{ . }}{{ end }}"


def incident(kind: IncidentKind, options: RuleOptions, without_details: str) -> str:
    """Told by the rank at fault if there is one, and else by the rank where the incident began first."""
    run, this = this_run(options), f'kind="{kind.name}"'

    def held(metric: Metric) -> str:
        return last_seen(run, options.incident_hold, metric, this)

    join = "* ignoring (layer, message) group_right ()"
    live = f"{select(catalog.INCIDENT_ONSET, run, this)} {join} {select(catalog.INCIDENT_INFO, run, this)}"
    told = f"({live} or on () {held(catalog.INCIDENT_ONSET)} {join} {held(catalog.INCIDENT_INFO)})"
    query, blame = f"{told} == on () group_left () min{told}", ""
    if kind.name == "stall":
        entered = select(catalog.RANK_COLLECTIVES, run)
        suspects = f"(({entered} == on () group_left () min({entered})) < on () group_left () max({entered}))"
        blame = _stopped_first(suspects, run)
    elif kind.name in BLOW_UPS:
        odd = "outlying" if kind.nature == "rise" else "not finite"
        own_loss = held(catalog.INCIDENT_OWN_LOSS)
        suspects = f"({own_loss} == 1 and on () {own_loss} == 0)"
        info = last_seen(run, options.incident_hold, catalog.RUN_INFO)
        where = "on rank {{ .Labels.rank }}, on host {{ .Labels.host }}, and not on all ranks"
        blame = lookup(f"{info} and on (rank) {suspects}", f" The loss was {odd} {where}.")
    if blame:
        query = f"({told} and on (rank) {suspects}) or on () {query}"
    info = f"last_over_time({select(catalog.RUN_INFO, run, 'rank=%[4]q')}[{options.incident_hold}])"
    cause = f"{select(catalog.INCIDENT_CAUSE, run, this, 'rank=%[4]q')}"
    cause = f"{cause} or on () last_over_time({cause}[{options.incident_hold}])"
    text = (
        "Run {{ $labels.run }}"
        + lookup(info, " on {{ .Labels.host }}", rank=".Labels.rank")
        + ', from step {{ printf "%.0f" .Value }}'
        "{{ with .Labels.layer }}, in layer {{ . }}{{ end }}"
        '{{ with .Labels.rank }}{{ if ne . "0" }}, on rank {{ . }}{{ end }}{{ end }}.'
        "{{ with .Labels.message }} {{ . }}{{ end }}"
    ) + lookup(cause, " Likely cause: {{ .Labels.summary }}", rank=".Labels.rank")
    return lookup(query, text, without_details) + blame


def died(options: RuleOptions) -> str:
    last = partial(last_seen, this_run(options), options.died_window)

    # An earlier attempt may have been on another host, or further on.
    newest = f"topk(1, {last(catalog.HEARTBEAT, _FIRST)})"
    step, alone = f"max({last(catalog.STEP)})", 'world_size="1"'
    saved = f"{last(catalog.CHECKPOINT_STEP, _FIRST)} and on (instance) {newest}"
    host = lookup(f"{last(catalog.RUN_INFO, alone)} and on (instance) {newest}", " on {{ .Labels.host }}")
    seen = lookup(step, ', last seen at step {{ printf "%.0f" .Value }}')
    text = "Run {{ $labels.run }}" + host
    text += f" crashed, was killed or cannot be reached{seen}, and has not come back."
    # One rank's end takes the others with it, so only an end that sets a rank apart says anything.
    for state, ending in (("running", "vanished"), ("failed", "raised an exception")):
        dead = f"({dead_processes(this_run(options), options.died_window, state)})"
        text += _process(options, f"({dead} and on () count{dead} == 1)", f"alone {ending}")
    text += lookup(saved, ' Last healthy checkpoint: step {{ printf "%.0f" .Value }}.')
    dead = dead_processes(this_run(options), options.died_window, "failed")
    failure = f"{last(catalog.RUN_FAILURE)} and ignoring (state, exception, message) ({dead})"
    return text + lookup(failure, _EXCEPTION)


def end_unseen(options: RuleOptions) -> str:
    return "Run {{ $labels.run }} ended " + lookup(
        rarely_scraped(this_run(options), options.died_window),
        "between two scrapes, which are too far apart to tell a stop from a kill.",
        "while Prometheus was down, so it may have finished or died.",
    )


def crash_loop(options: RuleOptions) -> str:
    last = partial(last_seen, this_run(options), options.crash_loop_window)

    step = lookup(f"max({last(catalog.FIRST_STEP)})", ' from step {{ printf "%.0f" .Value }}')
    text = "Run {{ $labels.run }} keeps failing and restarting" + step + ", and gets no further."
    return text + lookup(last(catalog.RUN_FAILURE), _EXCEPTION)


def ranks_missing(options: RuleOptions) -> str:
    dead = dead_processes(this_run(options), options.died_window, "running|failed")
    text = 'Run {{ $labels.run }} goes on with {{ printf "%.0f" $value }} of its ranks missing.'
    return text + _process(options, f"({dead})", "is gone")


def straggler(options: RuleOptions) -> str:
    info = select(catalog.RUN_INFO, this_run(options), "rank=%[4]q")
    host = lookup(info, ", on host {{ .Labels.host }},", rank="$labels.rank")
    waiting = (
        " keeps the others in run {{ $labels.run }} waiting {{ humanizePercentage $value }} of the time."
    )
    return "Rank {{ $labels.rank }}" + host + waiting


def _stopped_first(suspects: str, run: str) -> str:
    detail = partial(lookup, rank=".Labels.rank")

    device = f"topk(1, {select(catalog.GPU_MEMORY_ALLOCATED, run, 'rank=%[4]q')})"
    return lookup(
        suspects,
        " Rank {{ .Labels.rank }} stopped first"
        + detail(select(catalog.RUN_INFO, run, "rank=%[4]q"), ", on host {{ .Labels.host }}")
        + detail(device, ", GPU {{ .Labels.device }}")
        + detail(select(catalog.PHASE, run, "rank=%[4]q") + " == 1", ", in phase {{ .Labels.phase }}")
        + ".",
    )


def _process(options: RuleOptions, series: str, what: str) -> str:
    info = select(catalog.RUN_INFO, this_run(options), 'world_size!="1"')
    apart = ", ".join(("state", *catalog.RUN_INFO.labels))
    return lookup(
        f"last_over_time({info}[{options.died_window}]) and ignoring ({apart}) {series}",
        f" Rank {{{{ .Labels.rank }}}}, on host {{{{ .Labels.host }}}}, {what}.",
    )


def this_run(options: RuleOptions) -> str:
    """The labels go in through %q, which quotes as PromQL does, so a run may have any name."""
    run = "run=%[1]q,namespace=%[2]q,job=%[3]q"
    return f"{run},{options.selector.replace('%', '%%')}" if options.selector else run


def lookup(query: str, text: str, otherwise: str = "", rank: str = "") -> str:
    """`text`, about the query's result with the lowest rank."""
    query = " ".join(line.strip() for line in query.split("\n"))
    literal = json.dumps(query, ensure_ascii=False) if "`" in query else f"`{query}`"
    arguments = f"$labels.run $labels.namespace $labels.job {rank}".rstrip()
    return (
        f'{{{{ with printf {literal} {arguments} | query | sortByLabel "rank" -}}}}\n'
        f"{{{{ with first . }}}}{text}{{{{ end }}}}{otherwise and '{{ else }}'}{otherwise}{{{{ end }}}}"
    )
