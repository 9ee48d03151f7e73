"""`gradlens-otel replay`: the detectors, over logs that other programs wrote."""

import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from gradlens_otel.catalog import Training
from gradlens_otel.cli.stored import refusing

if TYPE_CHECKING:
    from gradlens_otel.cli.replayed import Replayed
    from gradlens_otel.history.logs import Figure

_COLOURS = {"critical": "red", "warning": "yellow", "info": None}  # the gravest first


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one incident a line, as JSON.")
@click.option(
    "--fail-on", type=click.Choice(list(_COLOURS)), help="Exit with 1 for an incident at least this grave."
)
@click.option("--step", metavar="NAME", help="The column of the step.")
@click.option("--loss", metavar="NAME", help="The column of the training loss.")
@click.option("--grad-norm", metavar="NAME", help="The column of the gradient norm.")
@click.option("--lr", metavar="NAME", help="The column of the learning rate.")
@click.option("--step-time", metavar="NAME", help="The column of the seconds that a step took.")
@click.option("--training", type=click.Choice(get_args(Training)), help="The kind of training.")
@click.option("--objective", metavar="NAME", help="The column that says whether the run succeeds.")
@click.option(
    "--direction", type=click.Choice(["minimize", "maximize"]), help="Which way the objective should go."
)
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if a file leaves it open.")
def replay(
    paths: tuple[str, ...], as_json: bool, fail_on: str | None, decimal: str | None, **flags: str | None
) -> None:
    """Run the detectors over training logs, stored runs, or every log under a folder.

    Reads tables, JSON, TensorBoard event files and what a training job printed. Exits with 2 if a log could
    not be read, with 1 for --fail-on, and otherwise with 0.
    """
    from gradlens_otel.cli.replayed import of_log, of_stored
    from gradlens_otel.config import load_settings
    from gradlens_otel.detectors.detection import Detection
    from gradlens_otel.detectors.task import TaskSettings
    from gradlens_otel.history.logs import Log, LogError
    from gradlens_otel.history.store.reader import is_stored
    from gradlens_otel.history.store.schema import StoreError

    figures: tuple[Figure, ...] = ("step", "loss", "grad-norm", "lr", "step-time")
    columns = {figure: name for figure in figures if (name := flags[figure.replace("-", "_")])}
    with refusing():
        task = load_settings({name: flags[name] or None for name in ("training", "objective", "direction")})
        task_settings = TaskSettings(task.training, task.objective, task.direction, task.limits)
        new_detection = partial(Detection, task.detectors, task_settings=task_settings)
        new_detection()

    metrics = {*filter(None, [task_settings.objective]), *task_settings.checked_limits}
    refused: list[str] = []
    severities: set[str] = set()

    def refuse(message: str) -> None:
        click.echo(message, err=True)
        refused.append(message)

    for given in paths:
        files = passed_over = 0
        for file in _files(given, refuse):
            path, shown = Path(file), click.format_filename(file)
            log = Log(path, columns, decimal, metrics)
            files += 1
            try:
                runs = [of_stored(path, new_detection())] if is_stored(path) else of_log(log, new_detection)
            except StoreError as error:
                refuse(str(error))
            except LogError as error:
                if file == given or log.recognised:
                    refuse(f"{shown}{f', {log.unit} {error.line}' if error.line else ''}: {error}")
                else:
                    passed_over += 1
            else:
                for run in runs:
                    _show(file, run, as_json)
                    severities.update(incident.severity for incident in run.incidents())
        if files == passed_over:
            refuse(f"{click.format_filename(given)}: found no training log in this folder.")
        elif passed_over:
            note = f"passed over {passed_over:,} of its files, in which no loss or reward was found."
            click.echo(f"{click.format_filename(given)}: {note} Name one to see why.", err=True)
    if refused:
        raise SystemExit(2)
    if fail_on and severities.intersection(list(_COLOURS)[: list(_COLOURS).index(fail_on) + 1]):
        raise SystemExit(1)


def _files(given: str, refuse: Callable[[str], None]) -> Iterator[str]:
    from gradlens_otel.history.logs import logs_under

    def unreadable(error: OSError) -> None:
        refuse(f"{click.format_filename(error.filename)}: cannot read it: {error.strerror}.")

    return map(str, logs_under(Path(given), unreadable)) if os.path.isdir(given) else iter([given])


def _show(file: str, run: "Replayed", as_json: bool) -> None:
    from gradlens_otel_exporters.encoding import to_json

    title = click.format_filename(file) + (f", run {run.name!r}" if run.name else "")
    detection = run.detection
    incidents = run.incidents()
    notes = run.notes + [f'has no "{name}", so that is not judged.' for name in detection.task.unseen()]
    if incidents and (dropped := incidents[-1].number - len(incidents)):
        notes.append(f"{dropped:,} old incidents are not shown; the mildest went first.")
    for note in notes:
        click.echo(f"{title}: {note}", err=True)
    if as_json:
        source = {"file": file, "run": run.name, "training": detection.training}
        for incident in incidents:
            click.echo(to_json(source | asdict(incident)))
        return
    found = Counter[str](incident.severity for incident in incidents)
    counts = [f"{found[severity]} {severity}" for severity in _COLOURS if found[severity]]
    click.secho(f"{title}: {run.rows:,} rows; {', '.join(counts) or 'no incidents'}", bold=True)
    click.echo(f"  Read {run.sources}.")
    by = f', by "{detection.objective}"' if detection.objective else ""
    click.echo(f"  Judged as {detection.training} training{by}.")
    for incident in incidents:
        end = "the end" if incident.resolved_step is None else f"{incident.resolved_step:,}"
        if incident.resolved_step is not None and incident.resolved_step < incident.step:
            end += " after the run went back"
        severity = click.style(f"{incident.severity:8}", fg=_COLOURS[incident.severity])
        click.echo(f"  {severity}  {incident.kind}, step {incident.step:,} to {end}")
        click.echo(textwrap.indent(incident.message, " " * 12))
