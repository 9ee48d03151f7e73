"""`gradlens-otel replay`: the detectors, over logs that other programs wrote."""

import textwrap
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gradlens_otel.cli.stored import refusing

if TYPE_CHECKING:
    from gradlens_otel.detectors.judge import Judge
    from gradlens_otel.history.logs import Figure, Log
    from gradlens_otel.records import Incident, Sample

_COLOURS = {"critical": "red", "warning": "yellow", "info": None}
_Replayed = tuple[int, str, list[str]]  # the number of rows, what was read from them, and notes


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one incident a line, as JSON.")
@click.option("--step", metavar="NAME", help="The column of the step.")
@click.option("--loss", metavar="NAME", help="The column of the training loss.")
@click.option("--grad-norm", metavar="NAME", help="The column of the gradient norm.")
@click.option("--lr", metavar="NAME", help="The column of the learning rate.")
@click.option("--step-time", metavar="NAME", help="The column of the seconds that a step took.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if a file leaves it open.")
def replay(files: tuple[str, ...], as_json: bool, decimal: str | None, **flags: str | None) -> None:
    """Run the detectors over training logs, or stored runs.

    Reads CSV, TSV, JSON Lines, trainer_state.json, Lightning's metrics.csv, Weights & Biases exports and
    TensorBoard event files. Exits with 2 if a file could not be read, and otherwise with 0.
    """
    from gradlens_otel.config import load_settings
    from gradlens_otel.detectors.judge import Judge
    from gradlens_otel.history.logs import Log, LogError
    from gradlens_otel.history.store.reader import is_stored, runs_in
    from gradlens_otel.history.store.schema import StoreError
    from gradlens_otel_exporters.encoding import to_json

    figures: tuple[Figure, ...] = ("step", "loss", "grad-norm", "lr", "step-time")
    columns = {figure: name for figure in figures if (name := flags[figure.replace("-", "_")])}
    with refusing():
        Judge(detectors := load_settings({}).detectors)

    failed = False
    for file in files:
        path, shown = Path(file), click.format_filename(file)
        log, judge = Log(path, columns, decimal), Judge(detectors)
        try:
            # A folder of runs is refused with a hint.
            rows, sources, notes = (
                _stored(path, judge) if is_stored(path) or runs_in(path) else _log(log, judge)
            )
        except (LogError, StoreError) as error:
            where = f", {log.unit} {error.line}" if isinstance(error, LogError) and error.line else ""
            click.echo(f"{shown}{where}: {error}" if isinstance(error, LogError) else str(error), err=True)
            failed = True
            continue
        incidents = judge.incidents()
        if incidents and (dropped := incidents[-1].number - len(incidents)):
            notes.append(f"{dropped:,} old incidents are not shown; the mildest went first.")
        for note in notes:
            click.echo(f"{shown}: {note}", err=True)
        if as_json:
            for incident in incidents:
                click.echo(to_json({"file": file} | asdict(incident)))
        else:
            _print(shown, sources, rows, incidents)
    if failed:
        raise SystemExit(2)


def _stored(folder: Path, judge: "Judge") -> _Replayed:
    from gradlens_otel.history.store.reader import Reader, locate
    from gradlens_otel.history.store.samples import samples_of
    from gradlens_otel.history.store.schema import STEPS

    reader = Reader(locate(folder))
    parts, thinned = reader.parts(STEPS, thinned=False), reader.thinned_until()
    for place, (attempt, table) in enumerate(parts):
        if place:
            judge.resume(judge.state(), int(table.steps[0]), attempt.counts_on)
        for sample in samples_of(table):
            judge.observe(sample)
    notes = (
        []
        if thinned is None
        else [f"steps up to {thinned:,} were thinned to their extremes, and are left out."]
    )
    rows = sum(len(table.steps) for _, table in parts)
    return rows, "the stored whole-model figures, and none of the layers'", notes


def _log(log: "Log", judge: "Judge") -> _Replayed:
    from gradlens_otel.detectors.baselines.series import ARMED_AFTER

    (rows, restarts), notes = judge_all(log, judge), []
    if rows <= ARMED_AFTER:
        notes.append(f"has too few rows to judge a rise or a fall: a baseline takes {ARMED_AFTER}.")
    if log.cut:
        notes.append(f"{log.unit} {log.cut} is cut short, and was left out.")
    if restarts:
        notes.append(f"holds {restarts + 1} runs that start from the first step; each has its own baseline.")
    read = ", ".join(f'{figure} from "{name}"' for figure, name in log.columns.items())
    return rows, read + ("" if "step" in log.columns else "; steps are row numbers"), notes


def judge_all(samples: "Iterable[Sample]", judge: "Judge") -> tuple[int, int]:
    """Counts the samples, and the times that the run began again from its start in the same file."""
    rows = restarts = step = 0
    first: Sample | None = None
    start = latest = 0.0
    for sample in samples:
        rows += 1
        if (loss := sample.loss) is not None:
            if first is None:
                first, start = sample, loss
            # A step counter that starts again with each epoch leaves the loss where it was.
            elif sample.step <= first.step < step and not abs(loss - start) >= abs(loss - latest):
                restarts += 1
                judge.rebaseline()
            step, latest = sample.step, loss
        judge.observe(sample)
    return rows, restarts


def _print(file: str, sources: str, rows: int, incidents: "list[Incident]") -> None:
    counts = [
        f"{count} {severity}"
        for severity in _COLOURS
        if (count := sum(incident.severity == severity for incident in incidents))
    ]
    click.secho(f"{file}: {rows:,} rows; {', '.join(counts) or 'no incidents'}", bold=True)
    click.echo(f"  Read {sources}.")
    for incident in incidents:
        end = "the end" if incident.resolved_step is None else f"{incident.resolved_step:,}"
        if incident.resolved_step is not None and incident.resolved_step < incident.step:
            end += " after the run went back"
        severity = click.style(f"{incident.severity:8}", fg=_COLOURS[incident.severity])
        click.echo(f"  {severity}  {incident.kind}, step {incident.step:,} to {end}")
        click.echo(textwrap.indent(incident.message, " " * 12))
