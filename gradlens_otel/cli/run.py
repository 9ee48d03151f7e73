"""gradlens-otel run"""

import os
import signal
from pathlib import Path

import click

from gradlens_otel.cli.stored import refusing

_BOOT = Path(__file__).resolve().parents[1] / "integrations" / "boot"


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Monitor a program that was not changed: run -- python train.py

    The program takes this process's place. Settings come from GRADLENS_* variables.
    """
    from gradlens_otel.config import load_settings

    with refusing():
        if detectors := load_settings({}).detectors:
            from gradlens_otel.detectors.settings import thresholds

            thresholds(detectors)
    path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    environ = {**os.environ, "PYTHONPATH": path}
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the program would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        hint = f" Did you mean: run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise click.UsageError(f"cannot run {command[0]!r}: {error.strerror}.{hint}") from None
