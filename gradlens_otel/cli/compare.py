"""gradlens-otel compare"""

import math
from pathlib import Path

import click

from gradlens_otel.cli.stored import refusing


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a percentage of 0 or more, such as 10.")


@click.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print it as one JSON object.")
@click.option(
    "--max-slowdown",
    metavar="PERCENT",
    type=_percent,
    help="Exit with 1 if B's steps take that much longer than A's, at least half of it beyond their noise.",
)
def compare(a: Path, b: Path, as_json: bool, max_slowdown: float | None) -> None:
    """How the stored run B differs from A: each part's time, memory, settings, and where the losses part."""
    from gradlens_otel.diagnosis.differences import differences
    from gradlens_otel.history.store.reader import Reader, locate
    from gradlens_otel_exporters.encoding import encodable, to_json

    with refusing():
        found = differences(*(Reader(locate(path.expanduser())) for path in (a, b)))
    click.echo(to_json(found.as_json()) if as_json else encodable(str(found)))
    with refusing():
        too_slow = max_slowdown is not None and found.is_slower(max_slowdown)
    if too_slow:
        raise click.ClickException(f"B's steps take over {max_slowdown:g}% longer than A's.")
