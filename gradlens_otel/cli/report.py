"""gradlens-otel report"""

from pathlib import Path

import click

from gradlens_otel.cli.stored import BadInput, output_option, refusing, run_arguments


@click.command()
@run_arguments
@output_option(default="report.html", show_default=True, help="The HTML file to write.")
@click.option(
    "--compare", metavar="RUN_DIR", type=click.Path(path_type=Path), help="A second run to overlay."
)
def report(run_dir: Path, rank: int | None, attempt: int | None, output: Path, compare: Path | None) -> None:
    """Write a stored run's page as one HTML file that works offline."""
    from gradlens_otel.runs import open_run

    if output.suffix.lower() == ".pdf":
        raise BadInput(f"{output}: a report is HTML. For a PDF, print it from a browser.")
    with refusing(output):
        run = open_run(run_dir, rank=rank, attempt=attempt)
        run.report(output, compare=open_run(compare) if compare else None)
    click.echo(f"Wrote {click.format_filename(output)}")
