"""gradlens-otel runs"""

import time
from pathlib import Path
from typing import Any

import click

from gradlens_otel.cli.stored import BadInput, refusing

_COLOURS = {"critical": "red", "warning": "yellow", "healthy": "green"}


@click.command()
@click.argument("directory", required=False, type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one run a line, as JSON.")
def runs(directory: Path | None, as_json: bool) -> None:
    """List stored runs, with trouble first. By default DIRECTORY is gradlens-runs."""
    from gradlens_otel.config import load_settings
    from gradlens_otel.diagnosis.listing import Listing
    from gradlens_otel_exporters.encoding import to_json

    with refusing():
        directory = (directory or Path(load_settings({}).directory)).expanduser()
        if not directory.is_dir():
            raise BadInput(f"{directory} is not a directory. Name the one that holds the runs.")
        rows = Listing(directory).rows()
    if not rows:
        click.echo(f"There are no runs in {click.format_filename(directory)}.", err=True)
    elif as_json:
        click.echo(b"\n".join(map(to_json, rows)))
    else:
        lines = [list(_cells(rows[0])), *(list(_cells(row).values()) for row in rows)]
        widths = [min(40, max(map(len, column))) for column in zip(*lines, strict=True)]
        for cells in lines:
            text = "  ".join(map(str.ljust, cells, widths)).rstrip()
            click.secho("".join(one if one.isprintable() else "?" for one in text), fg=_COLOURS.get(cells[1]))


def _cells(row: dict[str, Any]) -> dict[str, str]:
    incident, seen, value = row["incident"], row["last_seen"], row["objective_value"]
    return {
        "run": row["shown_as"],
        "verdict": row["verdict"],
        "state": row["state"],
        "step": "-" if row["step"] is None else f"{row['step']:,}",
        "loss": "-" if row["loss"] is None else f"{row['loss']:.4g}",
        "objective": "-" if value is None else f"{row['objective']} {value:.4g}",
        "open": str(len(row["open_incidents"])),
        "gravest incident": f"{incident['kind']} at {incident['step']:,}" if incident else "-",
        "labels": " ".join(map("=".join, row["labels"].items())) or "-",
        "last seen": time.strftime("%Y-%m-%d %H:%M", time.localtime(seen)) if seen else "-",
    }
