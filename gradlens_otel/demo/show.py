"""The demo as its user sees it."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gradlens_otel.demo.empty_sample import EMPTY_SAMPLE
from gradlens_otel.demo.faults import FAULTS, STALL_AFTER
from gradlens_otel.demo.training import Training
from gradlens_otel.guard import logger
from gradlens_otel.history.store.schema import StoreError
from gradlens_otel.monitor import Monitor, watch
from gradlens_otel.runs import open_run

SHOWN = {"empty_sample": EMPTY_SAMPLE, **FAULTS}
_COLOURS = {logging.WARNING: "yellow", logging.ERROR: "bold red"}


class _AboveTheBar(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(record.getMessage(), style=_COLOURS.get(record.levelno), markup=False)


def show(name: str, steps: int) -> Monitor:
    torch.set_num_threads(1)  # the model is too small to gain from more
    fault, console = SHOWN[name], Console(highlight=False, soft_wrap=True)
    training, at = fault.training("transformer", seed=0), fault.onset(steps)
    size = sum(parameter.numel() for parameter in training.model.parameters())
    console.print(f"Training a model of {size:,} parameters on the text of Python's language reference.")
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    handler = _AboveTheBar(console)
    logger.addHandler(handler)
    run = None if "GRADLENS_RUN" in os.environ else f"demo-{name}"
    try:
        with (
            watch(
                training.model,
                run=run,
                protect=fault.protect,
                stall_after=STALL_AFTER if name == "hung_loader" else None,
            ) as monitor,
            Progress(*columns, console=console) as progress,
        ):
            if monitor.url:
                console.print(
                    f"Watch it live at {monitor.url}/ or have Prometheus scrape {monitor.url}/metrics"
                )
            bar = progress.add_task("", total=steps)
            for step, batch in enumerate(monitor.track(fault.batches(training, steps, at)), 1):
                loss = training.step(batch)
                monitor.log(loss, samples=len(batch.targets), tokens=batch.targets.numel())
                progress.update(bar, completed=step, description=f"loss {loss:.3f}")
                if step % max(50, steps // 5) == 0:
                    _save(training, monitor, step)
                if step in (1, at - 1):
                    console.print(f"Step {step:,}: the loss is {loss:.3f}.")
                if step == max(1, at - 1) and (fault.kinds or fault.protect):
                    console.print(f"[bold]Step {at:,}: {fault.story}.")
    finally:
        logger.removeHandler(handler)
    for action in (one for one in monitor.incidents() if one.kind == "protection"):
        console.print(f"[bold]Protection:[/] {escape(action.message)}")
    if fault.protect:
        console.print(f"At the end the loss is {loss:.3f}.")
    incidents = [incident for incident in monitor.incidents() if incident.severity != "info"]
    for incident in incidents:
        found = f"{incident.severity} {incident.kind}, found at step {incident.detected_step:,}"
        console.print(f"[bold]Incident:[/] {found}.")
    if not incidents:
        hint = (
            " Detectors need some 200 steps to learn what is usual: try more --steps." if fault.kinds else ""
        )
        console.print(f"No incident opened.{hint}")
    for explanation in monitor.explain()[:1]:
        console.print(f"[bold]Likely cause:[/] {escape(explanation.summary)} {escape(explanation.remedy)}")
    if (folder := monitor.directory) is not None:
        _leave_report(folder, console)
    return monitor


def _save(training: Training, monitor: Monitor, step: int) -> None:
    if (folder := monitor.directory) is not None:
        with monitor.phase("checkpoint"), suppress(OSError, RuntimeError):
            torch.save(training.model.state_dict(), path := folder / f"step-{step}.pt")
            monitor.checkpoint(os.path.relpath(path))


def _leave_report(folder: Path, console: Console) -> None:
    try:
        open_run(folder).report(file := folder / "report.html")
    except (OSError, StoreError) as error:
        console.print(f"There is no report: {error}", markup=False)
    else:
        console.print(f"[bold]The report:[/] {escape(file.as_uri())}")
