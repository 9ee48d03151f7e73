"""gradlens-otel export"""

from pathlib import Path

import click

from gradlens_otel.cli.stored import output_option, refusing, run_arguments


@click.command()
@run_arguments
@output_option(required=True, help="A .csv, .jsonl or .xlsx file.")
@click.option(
    "--table",
    type=click.Choice(["steps", "layers", "incidents", "checkpoints"]),
    default="steps",
    show_default=True,
    help="Which of the run's tables.",
)
@click.option("--tag", "tags", metavar="NAME=VALUE", multiple=True, help="Only the steps that are marked so.")
@click.option("--redone", is_flag=True, help="Include the steps that a restart did again.")
def export(
    run_dir: Path,
    rank: int | None,
    attempt: int | None,
    output: Path,
    table: str,
    tags: tuple[str, ...],
    redone: bool,
) -> None:
    """Write a stored run's figures as CSV, JSON Lines or XLSX."""
    from gradlens_otel.runs import open_run

    if wrong := [tag for tag in tags if "=" not in tag]:
        raise click.UsageError(f"--tag takes NAME=VALUE, not {wrong[0]!r}.")
    with refusing(output):
        run = open_run(run_dir, rank=rank, attempt=attempt)
        run.export(output, table, tags=dict(tag.split("=", 1) for tag in tags), redone=redone)
        if len(run.attempts) > 1 and attempt is None:
            hint = "See --attempt and --redone for other steps."
            click.echo(f"The run has {len(run.attempts)} attempts. {hint}", err=True)
    click.echo(f"Wrote {click.format_filename(output)}")
