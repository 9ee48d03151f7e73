"""Prints the detectors' tables of benchmarks/README.md. Exits with 1 if a run was judged wrongly."""

import logging
from pathlib import Path

import click

from benchmarks.detection.healthy import KINDS
from benchmarks.detection.published import RULES
from benchmarks.detection.scoring import OURS, score_healthy, score_logs
from benchmarks.detection.speed import observe_microseconds, replay_rates


@click.group()
def main() -> None:
    """Measure the detectors, beside published rules."""


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def logs(folder: Path) -> None:
    """Real logs. FOLDER holds them and labels.tsv, with the columns file, label, step and note."""
    if not (folder / "labels.tsv").is_file():
        raise click.UsageError(f"{folder} has no labels.tsv.")
    counts, wrong = score_logs(folder)
    _header(
        "Rule",
        f"Troubled runs caught, of {counts['all', 'critical']}",
        f"Calm runs with a page, of {counts['all', 'calm']}",
    )
    for rule in (OURS, *RULES):
        _row(rule, counts[rule, "caught"], counts[rule, "false"])
    click.echo(
        f"\nLabelled warnings raised: {counts[OURS, 'warned']} of {counts['all', 'warning']}. "
        f"In {counts['all', 'calm rows']:,} calm rows: "
        f"{counts[OURS, 'calm warning']} warning, {counts[OURS, 'calm info']} info."
    )
    if wrong:
        raise SystemExit("\n".join(wrong))


@main.command()
@click.option("--steps", default=1_000_000, type=click.IntRange(100_000), help="Of each kind.")
@click.option("--seed", default=0, type=click.IntRange(0), help="Of the first run.")
def healthy(steps: int, seed: int) -> None:
    """False pages on generated healthy runs."""
    _header("Healthy run", OURS, *RULES, "Our warnings")
    pages = 0
    for kind in KINDS:
        counts = score_healthy(kind, steps, seed)
        _row(kind, *(f"{counts[column]:,}" for column in (OURS, *RULES, "warnings")))
        pages += counts[OURS]
    raise SystemExit(pages > 0)


@main.command()
@click.argument("names", nargs=-1)
@click.option("--seed", default=100, type=click.IntRange(0), help="The first. Those below 100 were tuned on.")
@click.option("--seeds", default=5, type=click.IntRange(1))
def kinds(names: tuple[str, ...], seed: int, seeds: int) -> None:
    """Real small runs of many kinds of training, or of those named, healthy and with a planted fault."""
    import torch

    from benchmarks.detection.kinds import TRAININGS, outcomes

    torch.set_num_threads(1)
    logging.disable()
    if unknown := set(names) - set(TRAININGS):
        raise click.UsageError(f"There is no kind {unknown.pop()}. There are {', '.join(TRAININGS)}.")
    _header("Training", "Healthy runs that page", "That warn", "Faults caught", "By a page", "Missed")
    pages = warnings = misses = 0
    for name in names or TRAININGS:
        calm, faulty = (list(outcomes(name, range(seed, seed + seeds), healthy)) for healthy in (True, False))
        severities = [{incident.severity for incident in one.incidents} for one in calm]
        paged, warned = (
            sum(severity in found for found in severities) for severity in ("critical", "warning")
        )
        missed = [str(one.trial.fault) for one in faulty if not one.is_caught("warning", "critical")]
        loud = sum(one.is_caught("critical") for one in faulty)
        _row(f"`{name}`", paged, warned, f"{seeds - len(missed)} of {seeds}", loud, ", ".join(missed))
        for one in calm:
            for incident in one.incidents:
                click.echo(f"{name}, seed {one.trial.seed}: {incident.kind}: {incident.message}", err=True)
        pages, warnings, misses = pages + paged, warnings + warned, misses + len(missed)
    runs = seeds * len(names or TRAININGS)
    _row("All", pages, warnings, f"{runs - misses} of {runs}", "", "")
    raise SystemExit(pages > 0 or max(warnings, misses) > runs / 10)


@main.command()
def speed() -> None:
    """The cost of judging a live step, and the speed of replay."""
    for layers in (10, 100, 1000):
        click.echo(f"A live step with {layers:,} layers: {observe_microseconds(layers):.1f} microseconds")
    for name, rate in replay_rates().items():
        click.echo(f"{name}: {rate:,.0f} rows a second")


def _header(*names: str) -> None:
    _row(*names)
    click.echo("|---" * len(names) + "|")


def _row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
