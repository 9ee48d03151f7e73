"""gradlens-otel explain"""

from dataclasses import asdict
from pathlib import Path

import click

from gradlens_otel.cli.stored import refusing, run_arguments


@click.command()
@run_arguments
@click.option("--json", "as_json", is_flag=True, help="Print one explanation a line, as JSON.")
def explain(run_dir: Path, rank: int | None, attempt: int | None, as_json: bool) -> None:
    """For each incident of a stored run: the evidence, the likely cause and what to try."""
    from gradlens_otel.runs import open_run
    from gradlens_otel_exporters.encoding import encodable, to_json

    with refusing():
        explanations = open_run(run_dir, rank=rank, attempt=attempt).explain()
    if as_json:
        for explanation in explanations:
            click.echo(to_json(asdict(explanation)))
    else:
        click.echo(encodable(str(explanations)))
