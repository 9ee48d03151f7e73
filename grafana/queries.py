"""PromQL over the dashboards' variables."""

from dataclasses import dataclass

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.rules.options import RuleOptions, seconds
from gradlens_otel.rules.promql import RUN, dead_runs, frozen_runs, select

# What `status()` gives for each, and its colour. A table sorts by that, so runs that have ended well come last.
STATUSES = {
    "Finished": (-2, "blue"),
    "Stopped": (-1, "#6e7b8b"),
    "Healthy": (0, "green"),
    "Unknown": (3, "purple"),
    "Warning": (4, "orange"),
    "Critical": (5, "red"),
    "Frozen": (6, "red"),
    "Dead": (7, "dark-red"),
    "Crash loop": (8, "dark-red"),
}
_INSTANCE = ',instance=~"$instance"'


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

    def peak(self, metric: Metric, *matchers: str) -> str:
        """The highest since the graph's last point, so that a long range hides no spike."""
        return f"max_over_time({self(metric, *matchers)}[$__rate_interval])"

    def alerts(self, *matchers: str) -> str:
        """Prometheus's own, which have no instance."""
        firing = ('alertstate="firing"', 'alertname=~"Gradlens.+"', 'run!=""', *matchers)
        return select("ALERTS", self.selector.replace(_INSTANCE, ""), *firing)

    def history(self, by: str) -> str:
        """When each incident of the time range was detected, in milliseconds."""
        starts = self(catalog.INCIDENT_START, 'severity!="info"')
        return f"min by ({by}) (min_over_time({starts}[$__range])) * 1000"

    def lost_hours(self, by: str, reason: str) -> str:
        """A rank has one accelerator. Its count goes on across restarts, so the highest is the latest."""
        lost = self(catalog.LOST_TIME, f'reason=~"{reason}"')
        return f"sum by ({by}) (max by ({RUN}, team, rank, reason) (max_over_time({lost}[$__range]))) / 3600"

    def step(self) -> str:
        return f"max by ({RUN}) ({self(catalog.STEP)}) or max by ({RUN}) ({self.last(catalog.STEP)})"

    def since_last_step(self) -> str:
        """At the last scrape, whose own age says nothing of the run."""
        running, last = self(catalog.RUN_STATE, 'state="running"'), self(catalog.LAST_STEP)
        return (
            f"clamp_min(min by ({RUN}) (timestamp({last}) - {last} and ignoring (state) {running} == 1), 0)"
        )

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

        def troubled(severity: str) -> str:
            grave = f'severity="{severity}"'
            now = f"{runs(self(catalog.INCIDENT_ACTIVE, grave))} or {runs(self.alerts(grave))}"
            return f"({now} or {verdict(severity)})"

        unseen = runs(self.alerts('alertname="GradlensEndUnseen"'))
        conditions = {
            "Crash loop": runs(self.alerts('alertname="GradlensCrashLoop"')),
            "Dead": f"({dead_runs(self.selector, '$__range')} unless {unseen})",
            "Frozen": frozen_runs(self.selector, seconds(RuleOptions.frozen_after) or 0),
            "Critical": troubled("critical"),
            "Warning": troubled("warning"),
            "Unknown": verdict("unknown"),
            "Healthy": runs(self(catalog.RUN_STATE, 'state="running"')),
            "Stopped": ended(self.last(catalog.RUN_STATE, 'state="stopped"')),
            "Finished": runs(self.last(catalog.RUN_STATE, 'state="finished"')),
        }
        return "\nor ".join(f"{runs} * {STATUSES[name][0]}" for name, runs in conditions.items())

    def incidents(self, by: str) -> str:
        """The onset step of each open incident, labelled with what its alert would say."""
        onset, info = self(catalog.INCIDENT_ONSET), self(catalog.INCIDENT_INFO)
        details = f"{onset} * ignoring (layer, message) group_right () {info}"
        severity = f"topk by ({RUN}, rank, kind) (1, {self(catalog.INCIDENT_ACTIVE)} == 1)"
        joined = f"({details}) * on ({RUN}, rank, kind) group_left (severity) {severity}"
        cause = f"topk by ({RUN}, rank, kind) (1, {self(catalog.INCIDENT_CAUSE)})"
        joined = (
            f"{joined} * on ({RUN}, rank, kind) group_left (cause) {cause} or on ({RUN}, rank, kind) {joined}"
        )
        return f"min by ({by}) (bottomk by ({RUN}, kind) (1, {joined}))"


every_run = Scope(f'job=~"$job"{_INSTANCE},namespace=~"$namespace"')
# PromQL takes what is between backticks as it is. None of Grafana's formats escapes both quotes and backslashes,
# so the label `run` never holds a backtick.
this_run = Scope(every_run.selector + ",run=`${run:raw}`")
