"""gradlens-otel run"""

import click

from gradlens_otel.cli.stored import BadInput, refusing


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--restarts", type=click.IntRange(min=0), default=0, metavar="N", help="Start it again, at most N times."
)
@click.option(
    "--restart-on", metavar="crash,stall,blowup", help="What brings a restart. By default, all three."
)
@click.option(
    "--resume-with",
    metavar="TEXT",
    help="Words to add when there is a checkpoint to resume from, as in '--resume {checkpoint}'.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(restarts: int, restart_on: str | None, resume_with: str | None, command: tuple[str, ...]) -> None:
    """Monitor a program that was not changed: run -- python train.py

    Its input, output, signals and exit status stay its own. Settings come from GRADLENS_* variables.
    """
    from gradlens_otel.config import load_settings
    from gradlens_otel.supervisor.options import checked
    from gradlens_otel.supervisor.parent import Refusal, supervise

    with refusing():
        if (settings := load_settings({})).detectors:
            from gradlens_otel.detectors.settings import thresholds

            thresholds(settings.detectors)
        options = checked(command, settings, restarts, restart_on, resume_with)
    try:
        supervise(options)
    except Refusal as error:
        raise BadInput(str(error)) from None
    except OSError as error:
        hint = f" Did you mean: run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise click.UsageError(f"cannot run {command[0]!r}: {error.strerror}.{hint}") from None
