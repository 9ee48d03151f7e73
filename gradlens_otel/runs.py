"""`open_run` and `Run`: a stored run, for people."""

import html
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.config import suggestion
from gradlens_otel.diagnosis.explanation import Explanations
from gradlens_otel.diagnosis.restarts import restarts_of
from gradlens_otel.diagnosis.stored import explain_stored, incidents_of, peers_of, stored_verdict
from gradlens_otel.diagnosis.timing import TimeReport, stored_timing
from gradlens_otel.history.export import write_rows
from gradlens_otel.history.store.reader import Reader, locate, rank_files
from gradlens_otel.history.store.rows import rows_of, step_columns
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.records import Checkpoint, Floats, Incident, Verdict
from gradlens_otel_exporters.page.document import report
from gradlens_otel_exporters.page.figure import overview
from gradlens_otel_exporters.page.views import in_model_order

Tags = Mapping[str, object]


def open_run(path: str | os.PathLike[str], *, rank: int | None = None, attempt: int | None = None) -> "Run":
    """Open a run's folder, such as `gradlens-runs/llama-ft`. The run may still be writing.

    By default this is the lowest rank, and the last attempt together with those that it resumes.
    Raises `StoreError`, a `ValueError`, if there is no readable run.
    """
    return Run(locate(Path(path).expanduser(), rank), attempt)


class ByLayer(NamedTuple):
    """`values[row, column]` is `layers[column]` at `steps[row]`; NaN where it was not measured."""

    steps: NDArray[np.int64]
    layers: tuple[str, ...]
    values: Floats


class Run:
    """One rank of a stored run. It holds no file open, and each call reads what is there now."""

    def __init__(self, file: Path, attempt: int | None = None) -> None:
        self._file, self._attempt = file.absolute(), attempt
        self.name, self.rank = (first := self._reader().attempt).run, first.rank

    @property
    def state(self) -> str:
        """`running`, `finished`, `stopped`, `failed`, or `lost` if it is gone without an end."""
        return self._reader().attempt.state

    @property
    def verdict(self) -> Verdict:
        """How the run stands, over all its ranks."""
        peers = peers_of(reader := self._reader())
        return stored_verdict(reader, peers, incidents_of(reader, peers), checkpoint=True)

    @property
    def ranks(self) -> list[int]:
        return list(rank_files(self._file.parent)) or [self.rank]

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """Every process that stored under this name and rank, oldest first."""
        names = ["number", "continues", "state", "host", "started", "updated", "first_step", "last_step"]
        names += ["goodput", "redone_steps", "world_size", "version", "error_type", "error_message"]
        names += ["restart_cause", "restart_step", "restart_checkpoint", "lost_steps", "stack"]
        return [{name: getattr(one, name) for name in names} for one in self._reader().attempts]

    @property
    def figures(self) -> list[str]:
        """The names that `layers` takes."""
        return self._reader().figures()

    def steps(self, *, tags: Tags | None = None, redone: bool = False) -> dict[str, NDArray[Any]]:
        """The whole-model figures, an array each: `step`, `loss`, `grad_norm` and whatever else was measured.

        `tags` keeps the steps that are marked so. `redone` adds those that a restart did again.
        """
        columns = step_columns(self._reader(), redone, tags or {})
        return {name: np.require(one, requirements="W") for name, one in columns.items()}

    def layers(self, figure: str = "gradient_norm", *, tags: Tags | None = None) -> ByLayer:
        """One figure of every layer, on the steps at which it was sampled."""
        reader = self._reader()
        if figure not in (figures := reader.figures()):
            hint = (
                suggestion(figure, figures) if figures else "Only rank 0 keeps any, from its first step on."
            )
            raise ValueError(f"The run has no figure {figure!r} for its layers. {hint}")
        table = reader.not_redone(figure)
        if tags:
            table = table.rows(np.isin(table.steps, step_columns(reader, False, tags, ())["step"]))
        return _by_layer(reader, table)

    def frame(self, figure: str | None = None, *, tags: Tags | None = None) -> Any:
        """`steps()` as a pandas frame; or `layers(figure)`, with the step as its index."""
        try:
            import pandas
        except ImportError:
            raise ImportError("Run.frame() needs pandas. Run.steps() and Run.layers() give arrays.") from None
        if figure is None:
            return pandas.DataFrame(self.steps(tags=tags))
        steps, layers, values = self.layers(figure, tags=tags)
        return pandas.DataFrame(values, pandas.Index(steps, name="step"), list(layers))

    def incidents(self) -> list[Incident]:
        """This rank's, oldest first."""
        return [one.incident for one in self._reader().incidents()]

    def recording(self, incident: Incident | int) -> ByLayer:
        """Every layer's gradient norm on every step around an incident, which may be given by its number."""
        reader, number = self._reader(), incident.number if isinstance(incident, Incident) else incident
        if not (tables := reader.recording(number)):
            raise ValueError(
                f"Incident {number} has no recording: it is only info, or that was dropped for room."
            )
        return _by_layer(reader, tables.get("gradient_norm") or tables[STEPS].only(()))

    def checkpoints(self) -> list[Checkpoint]:
        """Each has `step`, `path`, `healthy`, `time` and `file`. One whose file is lost is not healthy."""
        return self._reader().checkpoints()

    def modules(self) -> list[dict[str, Any]]:
        """The module tree in model order: `name`, `type`, and the module's own `parameters` and `trainable`."""
        return [module._asdict() for module in self._reader().modules()]

    def explain(self) -> Explanations:
        """The verdict, and for each incident above `info` on any rank: evidence, likely cause and what to try."""
        peers = peers_of(reader := self._reader())
        seen = incidents_of(reader, peers)
        serious = (one for one in seen if one.stored.incident.severity != "info")
        verdict = stored_verdict(reader, peers, seen, checkpoint=True)
        timing = stored_timing(reader, peers)
        return Explanations(map(explain_stored, serious), verdict, restarts_of(reader, peers), timing)

    def timing(self) -> TimeReport:
        """Where this rank's time went over all attempts, with the bottleneck and advice."""
        return stored_timing(reader := self._reader(), peers_of(reader))

    def export(
        self,
        path: str | os.PathLike[str],
        table: str = "steps",
        *,
        tags: Tags | None = None,
        redone: bool = False,
    ) -> None:
        """Write `steps`, `layers`, `incidents` or `checkpoints` to a .csv, .jsonl or .xlsx file."""
        write_rows(Path(path).expanduser(), *rows_of(self._reader(), table, redone, tags or {}), title=table)

    def report(self, path: str | os.PathLike[str], *, compare: "Run | None" = None) -> None:
        """Write the page as one file that needs no server and no network."""
        content = report(self._reader(), None if compare is None else compare._reader())
        Path(path).expanduser().write_text(content, encoding="utf-8")

    def plot(self) -> Any:
        """The overview as one Plotly figure."""
        return overview(self._reader())

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, rank {self.rank}, in {self._file.parent}>"

    def _repr_html_(self) -> str:
        page = html.escape(report(self._reader(), None))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" srcdoc="{page}"></iframe>'

    def _reader(self) -> Reader:
        return Reader(self._file, self._attempt)


def _by_layer(reader: Reader, table: StepTable) -> ByLayer:
    table = in_model_order(reader, table)
    return ByLayer(table.steps.astype(np.int64), table.columns, table.values.T.copy())
