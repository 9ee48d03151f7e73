"""The addresses in an alert. A dashboard opens at the time of the trouble, however late it is opened."""

from zlib import crc32

from gradlens_otel import catalog
from gradlens_otel.catalog import IncidentKind, Metric
from gradlens_otel.rules.descriptions import lookup, this_run
from gradlens_otel.rules.options import RuleOptions
from gradlens_otel.rules.promql import last_seen

AN_HOUR_AGO = "vector(time() - 3600)"
_THIS_RUN = (
    "?var-run={{ $labels.run | urlquery }}"
    "{{ with $labels.namespace }}&var-namespace={{ . | urlquery }}{{ end }}"
    "{{ with $labels.job }}&var-job={{ . | urlquery }}{{ end }}"
)


def panel_of(alert: str) -> int:
    """The alert's section on the Runbook dashboard. It must not change when alerts are added."""
    return crc32(alert.encode()) % 1_000_000


def runbook(alert: str, options: RuleOptions) -> str:
    if options.runbook_url:
        return f"{options.runbook_url}#{alert.lower()}"
    return f"{options.grafana_url.rstrip('/')}/d/gradlens-runbook?viewPanel={panel_of(alert)}"


def dashboard(name: str, since: str, options: RuleOptions) -> str:
    """The range goes on to the present, since a tile shows its end, and the reader wants to know what followed."""
    address = f"{options.grafana_url.rstrip('/')}/d/gradlens-{name}"
    if name == "fleet":
        return address
    # printf complains of arguments that no verb takes, unless one is taken by its number.
    start = lookup(f"({since}) * 1000 %.0[1]s", '&from={{ printf "%.0f" .Value }}')
    return address + _THIS_RUN + start + "&to=now"


def incident_time(kind: IncidentKind, options: RuleOptions) -> str:
    return _before(catalog.INCIDENT_START, "min", options.incident_hold, options, f'kind="{kind.name}"')


def last_sign_of_life(options: RuleOptions) -> str:
    return _before(catalog.HEARTBEAT, "max", options.died_window, options)


def _before(metric: Metric, pick: str, window: str, options: RuleOptions, *matchers: str) -> str:
    return f"{pick}({last_seen(this_run(options), window, metric, *matchers)}) - 1800 or {AN_HOUR_AGO}"
