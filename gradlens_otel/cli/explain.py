"""gradlens-otel explain"""

from dataclasses import asdict
from pathlib import Path

import click

from gradlens_otel.cli.stored import refusing, run_arguments


@click.command()
@run_arguments
@click.option("--json", "as_json", is_flag=True, help="Print one explanation a line, as JSON.")
def explain(run_dir: Path, rank: int | None, attempt: int | None, as_json: bool) -> None:
    """The verdict on a stored run, and for each incident: the evidence, the likely cause and what to try."""
    from gradlens_otel.runs import open_run
    from gradlens_otel_exporters.encoding import encodable, to_json

    with refusing():
        explanations = open_run(run_dir, rank=rank, attempt=attempt).explain()
    if as_json:
        verdict = explanations.verdict
        for explanation in explanations:
            click.echo(
                to_json(
                    asdict(explanation)
                    | {"verdict": verdict and asdict(verdict), "notes": explanations.notes}
                )
            )
        if not explanations and verdict is not None and (verdict.level != "healthy" or explanations.notes):
            click.echo(encodable(str(explanations)), err=True)  # or no lines would pass for no trouble
    else:
        click.echo(encodable(str(explanations)))
