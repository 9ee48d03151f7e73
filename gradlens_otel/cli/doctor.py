"""gradlens-otel doctor"""

import contextlib
import json
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

import click

from gradlens_otel.checkup import Result

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def _address(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        printable = re.fullmatch("[!-~]+", url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and printable:
            return url.rstrip("/")
    raise click.BadParameter("it must be an address such as http://localhost:9090.")


@click.command()
@click.option("--endpoint", metavar="URL", callback=_address, help="A live run's address, as it prints it.")
@click.option("--prometheus", metavar="URL", callback=_address, help="Prometheus's address.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def doctor(endpoint: str | None, prometheus: str | None, as_json: bool) -> None:
    """Check this environment and, given addresses, the way from a run to an alert.

    Contacts only the addresses that you give, and the Alertmanager that Prometheus names.
    Exits with 1 if a check failed.
    """
    results = []
    for result in _results(endpoint, prometheus):
        results.append(result)
        if not as_json:
            status = click.style(f"{result.status:8}", fg=_COLOURS[result.status])
            click.echo(f"{status} {result.check:13} {result.detail}")
            if result.fix:
                click.echo(f"{'':22} Fix: {result.fix}")
    if as_json:
        click.echo(json.dumps([result._asdict() for result in results], indent=2))
    if any(result.status == "failed" for result in results):
        raise SystemExit(1)


def _results(endpoint: str | None, prometheus: str | None) -> Iterator[Result]:
    from gradlens_otel.checkup.environment import check_outputs, check_packages
    from gradlens_otel.checkup.services import check_endpoint, check_prometheus
    from gradlens_otel.config import SettingError, load_settings
    from gradlens_otel.detectors.detection import Detection
    from gradlens_otel_exporters.http.access import read_token

    yield from check_packages()
    token = process = None
    try:
        settings = load_settings({})
        Detection(settings.detectors)
    except SettingError as error:
        yield Result("settings", "failed", str(error), "Correct that setting, or watch() will raise.")
    else:
        yield Result("settings", "ok", "those that are known have valid values")
        yield from check_outputs(settings, port=endpoint is None)
        with contextlib.suppress(SettingError):  # reported above
            token = read_token(settings)
    if endpoint:
        result, process = check_endpoint(endpoint, token)
        yield result
    if prometheus:
        yield from check_prometheus(prometheus, process)
