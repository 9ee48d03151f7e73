"""What a training job printed, among whatever else."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.header import HEADER_WITHIN, Header
from gradlens_otel.history.logs.names import meaning
from gradlens_otel.history.logs.printed import LONGEST, cleaned, figures
from gradlens_otel.history.logs.source import LogError, Row

_KERAS = re.compile(r"\s*(\d+)/(\d+|Unknown)\s+(?:\[[=>.]+\]|[━─]+|(- )?\d+m?s\b)")
_EPOCH = re.compile(r"[\W\d]*(start\w* )?epoch", re.IGNORECASE)
_KERAS_EPOCH = re.compile(r"Epoch \d+/\d+\s*$")
_BOXED = re.compile(r"\| +(\S+) +\| (\S*) *\|")  # a line of stable-baselines3's table
_YOLO_HEADER = re.compile(r"\s*Epoch\s+GPU_mem\s", re.IGNORECASE)
_YOLO_ROW = re.compile(r"\d+/\d+\s+[\d.]+G\s")
_Found: TypeAlias = dict[str, Any]


class Console:
    """A row for each line that states a figure. Of a line that is drawn again and again, the last counts."""

    def __init__(self, lines: Iterator[str], names: WantedColumns, header: Header | None) -> None:
        self._lines, self._names, self._header = lines, names, header
        self._epoch: str | None = None
        self._epochs = 0  # lines that began one
        self._bars: dict[str, str] = {}  # how far each is, by its length
        self._length: str | None = None  # of the bar of training
        self._keras: tuple[str, bool] | None = None  # the length of this epoch's bar, and whether it is full
        self._section = ""
        self._box: _Found = {}
        self._titles: list[str] = []
        self._loss = "lm loss"
        self.cut: int | None = None

    def __iter__(self) -> Iterator[Row]:
        names, at, held_place = self._names, 0, None
        held: _Found = {}
        for count, line in enumerate(self._lines, 1):
            found, place = self._read(line)
            if found and line[-1] != "\n" and line[-1] in "0123456789.eE+-" and held.keys() - found.keys():
                self.cut, found = count, {}
            if found and (place is None or place != held_place):
                yield at, held
                held, at, held_place = {}, count, place
            else:
                yield count, {}
            held.update((name, value) for name, value in found.items() if names[name])
        yield at, held
        if not at and self._header is None:
            header = f"header with column names in the first {HEADER_WITHIN} lines"
            raise LogError(f'found no {header}, and no line such as "step 10: loss 2.5".')
        for name in self._header.names if self._header and not at else ():
            names[name]  # so that the refusal can list them

    def _read(self, raw: str) -> tuple[_Found, object]:
        """A line's figures, and their place in the run if a later line for that place replaces them."""
        if raw[0] in "|-" and (boxed := self._boxed(raw)) is not None:
            return boxed, None
        if self._titles and (row := _YOLO_ROW.search(raw, 0, 40)):
            epoch, _, *values = raw[row.start() : LONGEST].split()
            found = dict(zip(self._titles, values, strict=False)) | {"epoch": epoch.partition("/")[0]}
            return found, found["epoch"]
        if not (line := cleaned(raw)):
            return {}, None
        if _YOLO_HEADER.match(line):
            self._titles = line.split()[2:-2]
        found = figures(line)
        length = found.pop("of", None)
        if "number of nan iterations" in found:
            self._megatron(found)
        elif not self._names.judges(found):
            if "epoch" in found and _EPOCH.match(line) and (_KERAS_EPOCH.search(line) or not self._keras):
                self._epoch, self._keras, self._epochs = found["epoch"], None, self._epochs + 1
            if length is not None and "%|" in line and len(self._bars) < 1000:
                self._bars.pop(length, None)
                self._bars[length] = found["progress"]
            return {}, None
        if bar := _KERAS.match(line):
            return self._of_keras(found, bar[1], bar[2]), self._epochs
        if self._epoch is not None:
            found.setdefault("epoch", self._epoch)
        if "step" in found or "progress" in found:
            return found, (found.get("epoch"), found.get("step"), found.get("progress"))
        if "{" in line and self._bars:  # Transformers' Trainer leaves the step to its bar
            self._length = self._length or next(reversed(self._bars))
            found["progress"] = self._bars[self._length]
        return found, None

    def _of_keras(self, found: _Found, count: str, length: str) -> _Found:
        """Bars that follow an epoch's own are those of `evaluate`."""
        if self._keras is not None and self._keras[1] and (length != self._keras[0] or count != length):
            return {}
        self._keras = (length, count == length)
        return {} if self._epoch is None else found | {"epoch": self._epoch}

    def _megatron(self, found: _Found) -> None:
        """It prints no loss, or 0, if every step was skipped or the loss is NaN."""
        losses = [name for name in found if (meaning(name) or ("",))[0] in ("loss", "part")]
        self._loss = losses[0] if losses else self._loss
        ruined, skipped = (found.get(f"number of {sort} iterations") != "0" for sort in ("nan", "skipped"))
        if not losses or (skipped and not float(found[self._loss])):
            for name in losses:
                del found[name]
            if ruined or not skipped:
                found[self._loss] = "nan"

    def _boxed(self, line: str) -> _Found | None:
        if cell := _BOXED.fullmatch(line[:200].rstrip()):
            name, value = cell.groups()
            if name.endswith("/"):
                self._section = name
            elif len(self._box) < 1000:
                self._box[self._section + name] = value
            return {}
        if self._box and line.startswith("---"):
            box, self._box, self._section = self._box, {}, ""
            return box if self._names.judges(box) else {}
        return None
