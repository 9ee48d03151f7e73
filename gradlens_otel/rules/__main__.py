"""`python -m gradlens_otel.rules` prints a rule file."""

from typing import Any

import click

from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--selector", default="", help='Label matchers for every series, such as team="vision".')
@click.option(
    "--target", "targets", multiple=True, default=RuleOptions.targets, help="Matchers for our targets."
)
@click.option(
    "--runbook-url",
    default=RuleOptions.runbook_url,
    help="Where your team reads the runbook, if not in Grafana.",
)
@click.option("--grafana-url", default=RuleOptions.grafana_url, help="Where your team opens Grafana.")
@click.option(
    "--incident-hold", default=RuleOptions.incident_hold, help="How long an alert outlives its process."
)
@click.option("--frozen-after", default=RuleOptions.frozen_after, help="Age at which a heartbeat is a stall.")
@click.option("--died-after", default=RuleOptions.died_after, help="Grace for a dead run to restart.")
@click.option("--died-window", default=RuleOptions.died_window, help="How long a dead run is remembered.")
@click.option("--crash-loop-window", default=RuleOptions.crash_loop_window, help="Span of three restarts.")
@click.option("--missing-after", default=RuleOptions.missing_after, help="Wait on a missing rank.")
@click.option("--straggler-after", default=RuleOptions.straggler_after, help="Wait on a slow rank.")
@click.option("--straggler-window", default=RuleOptions.straggler_window, help="Span of a rank's mean wait.")
@click.option("--checkpoint-after", default=RuleOptions.checkpoint_after, help="Least age of an overdue one.")
@click.option("--mfu-after", default=RuleOptions.mfu_after, help="Wait on a drop in MFU.")
@click.option("--mfu-window", default=RuleOptions.mfu_window, help="Span of the usual MFU.")
@click.option("--failing-after", default=RuleOptions.failing_after, help="Wait on the monitor's own failure.")
@click.option("--unreachable-after", default=RuleOptions.unreachable_after, help="Wait on a new target.")
@click.option(
    "--unreachable-window", default=RuleOptions.unreachable_window, help="How long a gap forgets a target."
)
def main(**given: Any) -> None:
    """Print the Prometheus alerting rules."""
    try:
        options = RuleOptions(**given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo(render(options), nl=False)


if __name__ == "__main__":
    main()
