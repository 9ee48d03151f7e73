"""From the rows of one run to samples."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from gradlens_otel.catalog import LOSS_SCALE
from gradlens_otel.history.logs.blanks import Blanks
from gradlens_otel.history.logs.cells import Cells
from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.names import Role, is_held_out, term, words
from gradlens_otel.history.logs.numbers import is_missing
from gradlens_otel.history.logs.source import LogError, Row
from gradlens_otel.history.logs.steps import Steps
from gradlens_otel.records import Sample

MEASURED: tuple[Role, ...] = ("step", "loss", "grad-norm", "lr", "step-time")
_CHOSEN: tuple[Role, ...] = (*MEASURED, "epoch", "split", "scale", "skips")
_LAST_STEP = 2.0**63
_Figures = dict[str, float]


class LoggedRun:
    """Rows of one step that hold different figures are one sample."""

    def __init__(self, name: str | None, names: WantedColumns, decimal: str | None) -> None:
        self.name, self.names = name, names
        self.columns: dict[Role, str] = {}
        self.parts: list[str] = []  # several losses
        self.summed = False  # and the loss is their sum
        self.judged = False
        self.steps, self.blanks = Steps(), Blanks()
        self._cells = Cells(decimal)
        self._held: Sample | None = None
        self._empty = False  # the held sample's loss is an empty cell
        self._counted = False  # the step's column is only a counter, and may hold anything
        self._last_step: int | None = None
        self._known = -1

    def prepare(self, rows: Sequence[Row], separator: str | None) -> None:
        """Choose the columns by the first rows."""
        self._choose(rows)
        if separator is not None:
            losses = [*self.parts, *self.names.of("score")[:5], self.columns.get("loss", "")]
            self._cells.find_marks(rows, {*self.columns.values(), *losses}, losses, separator)
        if "step" not in self.columns and (name := self._counter(rows)):
            self.columns["step"], self._counted = name, True
        read = self._cells[name := self.columns.get("step", "")]
        steps = [step for line, values in rows[:-1] if (step := read(values.get(name), line)) is not None]
        if len(set(steps)) > 2 and steps == sorted(steps, reverse=True):
            raise LogError(f'"{name}" runs backwards. Sort the rows, oldest first.', rows[1][0])
        self.blanks.sparse = self.name is not None or "_step" in self.names  # W&B spells NaN out

    def add(self, line: int, values: dict[str, Any], cut: bool) -> Sequence[Sample]:
        """The samples that this row completes. If it raises for a line that is `cut`, nothing has changed."""
        if len(self.names.candidates) != self._known:  # JSON and events can bring a new name at any time
            self._choose([(line, values)])
            self._bind()
        get = values.get
        step_name, loss_name, norm_name, rate_name, time_name, epoch_name, split = self._bound
        read_step, read_loss, read_norm, read_rate, read_time = self._readers
        if split and isinstance(part := get(split), str) and is_held_out(part[:40]):
            own = (step_name, epoch_name)
            values = {name if name in own else f"val/{name}": value for name, value in values.items()}
            get = values.get
        # Most rows lack some figures, and an event has only one.
        loss = None if (cell := get(loss_name)) is None else read_loss(cell, line)
        norm = None if (cell := get(norm_name)) is None else read_norm(cell, line)
        rate = None if (cell := get(rate_name)) is None else read_rate(cell, line)
        seconds = None if (cell := get(time_name)) is None else read_time(cell, line)
        seconds, given = seconds and seconds / self._per_second, read_step(get(step_name), line)
        epoch = self._cells[epoch_name](get(epoch_name), line) if epoch_name else None
        losses, custom = (None, None) if self._taken.issuperset(values) else self._others(values, line)
        empty = loss is None and get(loss_name, 0) in ("", None)
        trained = loss is not None or norm is not None or losses is not None
        if not (trained or empty or custom or rate is not None or seconds is not None):
            return ()
        steps = self.steps
        if given is not None and (count := self._whole(given, line)) is not None:
            if cut and count < steps.now:
                raise LogError("cut short")
            if trained or (empty and not self.blanks.sparse):
                steps.of_training(count, epoch)
            elif not steps.of_other(count, next(iter(custom or ()), "")):
                return ()
        elif not step_name and (trained or not self._trains or (empty and not self.blanks.sparse)):
            steps.now += 1
        if epoch is not None:
            custom = (custom or {}) | {"epoch": epoch}
        held = self._held
        if held is None or held.step != steps.now or _has_already(held, loss, norm, losses):
            done, held = self._complete(), Sample(steps.now, loss, norm, rate, seconds)
            self._held, self._empty, held.losses, held.custom = held, empty, losses, custom
            return done
        held.loss = held.loss if loss is None else loss
        held.gradient_norm = held.gradient_norm if norm is None else norm
        held.learning_rate = held.learning_rate if rate is None else rate
        held.step_seconds = held.step_seconds if seconds is None else seconds
        held.losses = (held.losses or {}) | losses if losses else held.losses
        held.custom = (held.custom or {}) | custom if custom else held.custom
        return ()

    def end(self) -> Iterator[Sample]:
        yield from self._complete()
        yield from self.blanks.end()
        self.judged |= self.blanks.first is not None

    def _choose(self, rows: Sequence[Row]) -> None:
        names = self.names
        for role in _CHOSEN:
            if role not in self.columns and (name := names.choose(role, rows)) is not None:
                self.columns[role] = name
        self.parts = names.of("part")
        if not self.parts and "loss" not in self.columns and (name := names.choose("error", rows)):
            self.columns["loss"] = name
        terms = {term(name) for name in self.parts}
        self.summed = "loss" not in self.columns and len(terms) > 1 and None not in terms
        self._held_out = [name for name in names.of("score") if self.summed and term(name) in terms]

    def _counter(self, rows: Sequence[Row]) -> str | None:
        """The first of the epoch and its like that is whole, and moves on with most rows of training."""
        figures = [*self.parts, self.columns.get("loss", ""), self.columns.get("grad-norm", "")]
        split = self.columns.get("split", "")
        rows = [row for row in rows if not is_held_out(str(row[1].get(split))[:40])]
        rows = [row for row in rows if not all(is_missing(row[1].get(name)) for name in figures)] or rows
        counters = self.names.of("counter")
        for name in (*counters[:1] * (counters[:1] == ["progress"]), *self.names.of("epoch"), *counters):
            counts = [self._cells[name](values.get(name), line) for line, values in rows]
            whole = [count for count in counts if count is not None and count.is_integer()]
            rises = sum(before < after or before > after == whole[0] for before, after in pairwise(whole))
            if whole and len(whole) + counts.count(None) == len(counts) and rises >= 0.7 * (len(rows) - 1):
                return name
        return None

    def _bind(self) -> None:
        self._known = len(self.names.candidates)
        self._bound = [self.columns.get(role, "") for role in _CHOSEN[:7]]
        self._readers = [self._cells.strict(name) for name in self._bound[:5]]
        if self._counted:
            self._readers[0] = self._cells[self._bound[0]]
        self._taken = {*self._bound, *self.names.of("step"), "index", "progress"}
        self._parts = {name: self._cells.strict(name) for name in self.parts if "loss" not in self.columns}
        self._parts = {name: self._cells[name] for name in self.parts} | self._parts
        self._trains = bool(self.parts or self._bound[1] or self._bound[2])
        self._per_second = 1000 if "ms" in words(self._bound[4]) else 1

    def _others(self, values: dict[str, Any], line: int) -> tuple[_Figures | None, _Figures | None]:
        losses: _Figures = {}
        custom: _Figures = {}
        taken, parts, cells = self._taken, self._parts, self._cells
        for name, value in values.items():
            if value != "" and name not in taken:
                read = parts.get(name)
                if (figure := (read or cells[name])(value, line)) is not None:
                    (losses if read else custom)[name] = figure
        return losses or None, custom or None

    def _whole(self, given: float, line: int) -> int | None:
        if abs(given) <= _LAST_STEP and (self._counted or given.is_integer()):
            return int(given)
        if self._counted:
            return None
        fault = "too large for a step" if given.is_integer() else "not a whole number"
        raise LogError(f'"{self.columns["step"]}" is {given}, which is {fault}.', line)

    def _complete(self) -> Sequence[Sample]:
        if (sample := self._held) is None:
            return ()
        self._held = None
        losses, custom = sample.losses, sample.custom
        if losses and len(losses) == len(self.parts) and "loss" not in self.columns:
            sample.loss = sum(losses.values()) if self.summed or len(losses) == 1 else None
        if custom and self._held_out and all(name in custom for name in self._held_out):
            sample.custom = {"val/loss": sum(custom[name] for name in self._held_out)} | custom
        if custom or not math.isfinite(sample.gradient_norm or 0):
            self._note_skip(sample, custom or {})
        self._last_step = sample.step
        if not self.judged:
            scored = any(name in self.names.candidates for name in custom or ())
            trained = sample.loss is not None or sample.gradient_norm is not None or bool(losses)
            self.judged = trained or scored
        if self.blanks.sparse:
            return (sample,)
        return self.blanks.add(sample, self._empty and sample.loss is None)

    def _note_skip(self, sample: Sample, custom: dict[str, float]) -> None:
        """One step that a scaler skipped makes a mean over many steps infinite, which then says nothing."""
        if (scale := custom.get(self.columns.get("scale", ""))) is not None:
            sample.figures[LOSS_SCALE.column] = scale
        skips = custom.get(self.columns.get("skips", ""), 0)
        by_epoch = self.columns.get("step", "") == self.columns.get("epoch")
        single = not by_epoch and (self._last_step is None or sample.step - self._last_step == 1)
        overflowed = not math.isfinite(sample.gradient_norm or 0) and math.isfinite(sample.loss or 0)
        scaled = by_epoch if scale is None else scale > 1
        if skips and sample.loss is None and sample.losses is None:
            sample.skipped, sample.gradient_norm = True, None
        elif overflowed and scaled:
            sample.skipped, sample.gradient_norm = single, None


def _has_already(held: Sample, loss: float | None, norm: float | None, losses: _Figures | None) -> bool:
    """A row that logs a step's figure again is a sample of its own."""
    if losses and held.losses and not held.losses.keys().isdisjoint(losses):
        return True
    return held.loss is not None if loss is not None else norm is not None and held.gradient_norm is not None
