"""PromQL over the dashboards' variables."""

from dataclasses import dataclass

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.rules.options import RuleOptions, seconds
from gradlens_otel.rules.promql import RUN, dead_runs, frozen_runs, select

# What `status()` gives, as its place here, with the colour that shows it.
STATUSES = {
    "Healthy": "green",
    "Finished": "blue",
    "Stopped": "text",
    "Unknown": "purple",
    "Warning": "orange",
    "Critical": "red",
    "Frozen": "red",
    "Dead": "dark-red",
}


@dataclass(frozen=True)
class Scope:
    """The series that a dashboard is about."""

    selector: str

    def __call__(self, metric: Metric | str, *matchers: str) -> str:
        return select(metric, self.selector, *matchers)

    def rate(self, metric: Metric | str, *matchers: str) -> str:
        return f"rate({self(metric, *matchers)}[$__rate_interval])"

    def last(self, metric: Metric, *matchers: str) -> str:
        """Also for a process that ended within the time range."""
        return f"last_over_time({self(metric, *matchers)}[$__range])"

    def step(self) -> str:
        return f"max by ({RUN}) ({self(catalog.STEP)}) or max by ({RUN}) ({self.last(catalog.STEP)})"

    def since_last_step(self) -> str:
        running = self(catalog.RUN_STATE, 'state="running"')
        return f"time() - max by ({RUN}) ({self(catalog.LAST_STEP)} and ignoring (state) {running} == 1)"

    def status(self) -> str:
        """For each run, the first of these that holds."""

        def runs(series: str) -> str:
            return f"group by ({RUN}) ({series} == 1)"

        def ended(series: str) -> str:
            """It was so at the last scrape of a process, and none has started since."""
            return (
                f"group by ({RUN}) (({self.last(catalog.HEARTBEAT)} and ignoring (state, verdict) {series} == 1)"
                f" >= on ({RUN}) group_left () max by ({RUN}) ({self.last(catalog.RUN_START)}))"
            )

        def verdict(level: str) -> str:
            return ended(self.last(catalog.RUN_VERDICT, f'verdict="{level}"'))

        critical, warning = 'severity="critical"', 'severity="warning"'
        conditions = {
            "Dead": dead_runs(self.selector, "$__range"),
            "Frozen": frozen_runs(self.selector, seconds(RuleOptions.frozen_after) or 0),
            "Critical": f"({runs(self(catalog.INCIDENT_ACTIVE, critical))} or {verdict('critical')})",
            "Warning": f"({runs(self(catalog.INCIDENT_ACTIVE, warning))} or {verdict('warning')})",
            "Unknown": verdict("unknown"),
            "Healthy": runs(self(catalog.RUN_STATE, 'state="running"')),
            "Stopped": ended(self.last(catalog.RUN_STATE, 'state="stopped"')),
            "Finished": runs(self.last(catalog.RUN_STATE, 'state="finished"')),
        }
        return "\nor ".join(f"{runs} * {list(STATUSES).index(name)}" for name, runs in conditions.items())

    def incidents(self, by: str) -> str:
        """The onset step of each open incident, labelled with what its alert would say."""
        onset, info = self(catalog.INCIDENT_ONSET), self(catalog.INCIDENT_INFO)
        details = f"{onset} * ignoring (layer, message) group_right () {info}"
        severity = f"topk by ({RUN}, rank, kind) (1, {self(catalog.INCIDENT_ACTIVE)} == 1)"
        joined = f"({details}) * on ({RUN}, rank, kind) group_left (severity) {severity}"
        return f"min by ({by}) (bottomk by ({RUN}, kind) (1, {joined}))"


every_run = Scope('job=~"$job",instance=~"$instance",namespace=~"$namespace"')
this_run = Scope(every_run.selector + ',run="$run"')
