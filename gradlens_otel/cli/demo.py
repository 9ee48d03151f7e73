"""gradlens-otel demo"""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from gradlens_otel.cli.stored import refusing

# The keys of demo.show.SHOWN, which cannot be imported without torch.
FAULT_NAMES = (
    "empty_sample",
    "high_lr",
    "attention_growth",
    "rate_spike",
    "nan_batch",
    "poisoned_weight",
    "fp16_overflow",
    "dying_relus",
    "deep_sigmoid",
    "left_out_layer",
    "no_zero_grad",
    "hung_loader",
    "memory_leak",
    "none",
)


@click.command()
@click.option(
    "--fault",
    type=click.Choice((*FAULT_NAMES, "killed")),
    default="empty_sample",
    show_default=True,
    help="What goes wrong.",
)
@click.option(
    "--steps", type=click.IntRange(min=1), default=1200, show_default=True, help="How long it trains."
)
def demo(fault: str, steps: int) -> None:
    """Train a small transformer on real text under the monitor, and plant a fault in it.

    In a terminal, the run's page then stays up until you press Enter. Settings such as GRADLENS_PORT
    apply, as they do to any run.
    """
    if fault == "killed":
        return _show_restart(steps)
    from gradlens_otel.config import SettingError
    from gradlens_otel.demo.show import show

    try:
        monitor = show(fault, steps)
    except SettingError as error:
        raise click.UsageError(str(error)) from None
    if monitor.directory is not None and monitor.url:
        _stay(monitor.directory, urlsplit(monitor.url).port or 0)


def _stay(folder: Path, port: int) -> None:
    """Serves the stored run to this host, at the live page's address if that is still free."""
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)):
        return
    from gradlens_otel.config import load_settings
    from gradlens_otel_exporters.http.access import read_token
    from gradlens_otel_exporters.http.sockets import address_of, bind
    from gradlens_otel_exporters.page.serving import serve_directory

    try:
        listener = bind("127.0.0.1", port)
    except OSError:
        listener = bind("127.0.0.1", 0)
    url, server = (
        address_of(listener, "http"),
        serve_directory(folder, listener, read_token(load_settings({}))),
    )
    click.secho(f"The page stays at {url}/ until you press Enter.", bold=True)
    with suppress(KeyboardInterrupt):
        sys.stdin.readline()
    server.stop()


def _show_restart(steps: int) -> None:
    from gradlens_otel.config import load_settings
    from gradlens_otel.history.store.place import folder_name
    from gradlens_otel.paths import absolute
    from gradlens_otel.runs import open_run

    with refusing():
        settings = load_settings({})
        name = settings.run or "demo-killed"
        (folder := absolute(settings.directory) / folder_name(name)).mkdir(parents=True, exist_ok=True)
    options = ["run", "--restarts", "1", "--resume-with", "--resume {checkpoint}", "--"]
    script = ["-m", "gradlens_otel.demo.killed", str(steps), str(folder)]
    click.echo(f"gradlens-otel {shlex.join([*options, 'python', *script])}")
    command = [sys.executable, "-m", "gradlens_otel", *options, sys.executable, *script]
    if status := subprocess.run(command, env=os.environ | {"GRADLENS_RUN": name}).returncode:
        sys.exit(status)
    click.echo(open_run(folder).explain())
    if settings.serve:
        _stay(folder, settings.port)
