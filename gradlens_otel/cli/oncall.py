"""gradlens-otel oncall"""

import os
import sys
from itertools import pairwise
from pathlib import Path

import click

_VARIABLES = {"--slack": "SLACK_WEBHOOK_URL", "--webhook": "ONCALL_WEBHOOK_URL"}


@click.command()
@click.option(
    "--slack", metavar="URL", envvar=_VARIABLES["--slack"], show_envvar=True, help="A Slack incoming webhook."
)
@click.option(
    "--webhook",
    metavar="URL",
    envvar=_VARIABLES["--webhook"],
    show_envvar=True,
    help="An address that takes Alertmanager's JSON.",
)
@click.option("--test", is_flag=True, help="Send one alert at the start, to show that they arrive.")
@click.option(
    "--directory",
    default="gradlens-oncall",
    type=click.Path(file_okay=False, path_type=Path),
    show_default=True,
    help="For the servers' data and logs.",
)
@click.option(
    "--prometheus-port", default=9090, type=click.IntRange(1, 65535), show_default=True, help="On loopback."
)
@click.option(
    "--alertmanager-port", default=9093, type=click.IntRange(1, 65535), show_default=True, help="On loopback."
)
def oncall(
    slack: str | None,
    webhook: str | None,
    test: bool,
    directory: Path,
    prometheus_port: int,
    alertmanager_port: int,
) -> None:
    """Watch your runs on this host, and get alerts: here, and in Slack or by a webhook.

    It runs the Prometheus and the Alertmanager that are installed, on loopback, until Ctrl-C.
    """
    _leave_the_command_line({"--slack": slack, "--webhook": webhook})

    import signal

    from gradlens_otel.checkup.paging import PagingError, Servers
    from gradlens_otel.checkup.relay import SLACK, WEBHOOK
    from gradlens_otel.cli.assets import bundled
    from gradlens_otel.config import SettingError, load_settings
    from gradlens_otel_exporters.http.access import read_token

    addresses = {name: address for name, address in ((SLACK, slack), (WEBHOOK, webhook)) if address}
    if not all(address.startswith(("http://", "https://")) for address in addresses.values()):
        raise click.UsageError("--slack and --webhook take an address that starts with http:// or https://.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)  # or the servers would outlive the terminal
    try:
        with Servers(directory, bundled(), click.echo) as servers:
            ports = {"prometheus": prometheus_port, "alertmanager": alertmanager_port}
            servers.start(ports, addresses, read_token(load_settings({})))
            click.echo(f"Watching your runs on this host. Alerts: http://127.0.0.1:{prometheus_port}/alerts")
            if test:
                servers.send_test()
            servers.wait()
    except (PagingError, SettingError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("Stopped. No more alerts are sent.")


def _leave_the_command_line(addresses: dict[str, str | None]) -> None:
    """Start again with the addresses in the environment, since `ps` shows the arguments to every user."""
    words = sys.orig_argv
    kept = [
        word
        for before, word in pairwise(words)
        if before not in _VARIABLES and word.partition("=")[0] not in _VARIABLES
    ]
    if "oncall" in words and len(kept) < len(words) - 1:
        given = {_VARIABLES[option]: address or "" for option, address in addresses.items()}
        os.execve(sys.executable, [sys.executable, *kept], os.environ | given)
