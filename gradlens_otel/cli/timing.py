"""gradlens-otel timing"""

from dataclasses import asdict
from pathlib import Path

import click

from gradlens_otel.cli.stored import refusing, run_arguments


@click.command()
@run_arguments
@click.option("--json", "as_json", is_flag=True, help="Print it as one JSON object.")
def timing(run_dir: Path, rank: int | None, attempt: int | None, as_json: bool) -> None:
    """Where a stored run's time went, its bottleneck, and what to try."""
    from gradlens_otel.runs import open_run
    from gradlens_otel_exporters.encoding import encodable, to_json

    with refusing():
        found = open_run(run_dir, rank=rank, attempt=attempt).timing()
    click.echo(to_json(asdict(found)) if as_json else encodable(str(found)))
