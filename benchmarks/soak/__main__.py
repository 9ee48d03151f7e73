"""`python -m benchmarks.soak`: exits with 1 if a limit is broken. It needs `make tools`."""

import sys
import tempfile
from pathlib import Path

import click

from benchmarks.soak.supervisor import soak
from benchmarks.soak.verdict import GROWTH, faults, growth


@click.command()
@click.option("--steps", default=1_000_000, type=click.IntRange(1), show_default=True)
@click.option("--rounds", default=8, type=click.IntRange(2), show_default=True, help="The first is warm-up.")
def main(steps, rounds):
    """Train under the monitor while its surroundings fail, and check that nothing grows or differs."""
    with tempfile.TemporaryDirectory() as directory:
        results = soak(Path(directory), steps, rounds, click.echo)
    for result in results:
        grown = ", ".join(f"{name} {growth(result, name):+g}" for name in GROWTH)
        click.echo(
            f"{result.run}, rank {result.rank}: {result.steps:,} steps; {grown}; "
            f"store {result.store_bytes / 1e6:.2f} MB; {result.failed_scrapes} of {result.scrapes} scrapes failed; "
            f"close() {result.close_seconds:.1f} s"
        )
    found = [fault for result in results for fault in faults(result)]
    click.echo("\n".join(found) or "All limits were kept, and the weights equal the unwatched runs'.")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
