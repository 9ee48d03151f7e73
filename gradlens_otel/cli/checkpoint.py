"""gradlens-otel checkpoint"""

import os
from pathlib import Path

import click

from gradlens_otel.cli.stored import refusing


@click.command()
@click.argument("run_dir", type=click.Path(path_type=Path))
def checkpoint(run_dir: Path) -> None:
    """Print the path of a stored run's last healthy checkpoint. Exits with 1 if there is none."""
    from gradlens_otel.runs import open_run

    with refusing():
        path = open_run(run_dir).verdict.checkpoint
    if path is None:
        raise click.ClickException(f"{run_dir} has no checkpoint that is both healthy and still there.")
    click.echo(os.fsencode(path))
