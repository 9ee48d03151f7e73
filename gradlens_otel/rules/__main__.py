"""`python -m gradlens_otel.rules` prints a rule file."""

from collections.abc import Callable
from typing import Any

import click

from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions


def _option(name: str, text: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(f"--{name}", default=getattr(RuleOptions, name.replace("-", "_")), help=text)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@_option("selector", 'Label matchers for every series, such as team="vision".')
@click.option(
    "--target", "targets", multiple=True, default=RuleOptions.targets, help="Matchers for our targets."
)
@_option("runbook-url", "Where your team reads the runbook, if not in Grafana.")
@_option("grafana-url", "Where your team opens Grafana.")
@_option("incident-hold", "How long an alert outlives its process.")
@_option("frozen-after", "Age at which a heartbeat is a stall.")
@_option("died-after", "Grace for a dead run to restart.")
@_option("died-window", "How long a dead run is remembered.")
@_option("crash-loop-window", "Span of three restarts.")
@_option("missing-after", "Wait on a missing rank.")
@_option("straggler-after", "Wait on a slow rank.")
@_option("straggler-window", "Span of a rank's mean wait.")
@_option("checkpoint-after", "Least age of an overdue one.")
@_option("mfu-after", "Wait on a drop in MFU.")
@_option("mfu-window", "Span of the usual MFU.")
@_option("failing-after", "Wait on the monitor's own failure.")
@_option("unreachable-after", "Wait on a new target.")
@_option("unreachable-window", "How long a gap forgets a target.")
def main(**given: Any) -> None:
    """Print the Prometheus alerting rules."""
    try:
        options = RuleOptions(**given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo(render(options), nl=False)


if __name__ == "__main__":
    main()
