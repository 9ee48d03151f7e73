"""gradlens-otel oncall"""

from pathlib import Path

import click


@click.command()
@click.option("--slack", metavar="URL", envvar="SLACK_WEBHOOK_URL", help="A Slack incoming webhook.")
@click.option("--webhook", metavar="URL", help="An address that takes Alertmanager's JSON.")
@click.option("--test", is_flag=True, help="Send one alert at the start, to show that they arrive.")
@click.option(
    "--directory",
    default="gradlens-oncall",
    type=click.Path(file_okay=False, path_type=Path),
    show_default=True,
    help="For the servers' data and logs.",
)
@click.option("--prometheus-port", default=9090, type=click.IntRange(1, 65535), show_default=True)
@click.option("--alertmanager-port", default=9093, type=click.IntRange(1, 65535), show_default=True)
def oncall(
    slack: str | None,
    webhook: str | None,
    test: bool,
    directory: Path,
    prometheus_port: int,
    alertmanager_port: int,
) -> None:
    """Watch every run on this host, and be paged: here, and in Slack or by a webhook.

    It runs the Prometheus and the Alertmanager that are installed, on loopback, until Ctrl-C.
    """
    import signal

    from gradlens_otel.checkup.paging import PagingError, Servers
    from gradlens_otel.cli.assets import bundled

    for address in filter(None, (slack, webhook)):
        if not address.startswith(("http://", "https://")):
            raise click.UsageError(
                "--slack and --webhook take an address that starts with http:// or https://."
            )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Servers(directory, bundled(), click.echo) as servers:
            servers.start(prometheus_port, alertmanager_port, slack, webhook)
            click.echo(f"Watching this host's runs. Alerts: http://127.0.0.1:{prometheus_port}/alerts")
            if test:
                servers.send_test(alertmanager_port)
            servers.wait()
    except (PagingError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("Stopped. Nobody is paged any more.")
