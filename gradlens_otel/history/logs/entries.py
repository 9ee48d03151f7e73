"""JSON Lines, a JSON list of entries, and the list in Hugging Face's trainer_state.json."""

import json
import re
import reprlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.document import DOCUMENT_LIMIT, entries_of
from gradlens_otel.history.logs.names import NAME_LIMIT
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError, Row, is_remark, lines, only_remarks

_REMARKS = r"(?>(?:\s|(?:#|//|```).*\n)*)"
_START = re.compile(_REMARKS + r"(?:\{\s*[\"}]|(?P<list>\[)\s*(?=[{\]]))")
_SKIPPED = re.compile(_REMARKS)
_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_SECOND = re.compile(r"\},?\s*\n\{")  # object of JSON Lines
_BETWEEN = re.compile(r"[\s,]*")
_KEY = re.compile(r'"([^"\n]{1,200})"\s*:\s*[\[{\d-]')  # of figures, or of a list of them
_EXPECTED = "Expected an object a line, a list of objects, or one object with lists of figures."
_DEPTH = 4
_decode = json.JSONDecoder().raw_decode


def is_json(head: str) -> bool:
    return _START.match(head) is not None


class Entries:
    """Gives an object at a time, so that a large document is never in memory."""

    def __init__(self, head: str, rest: Iterator[str], names: WantedColumns) -> None:
        self._head, self._rest, self._names = head, rest, names
        self.cut: int | None = None
        self.recognised = False  # as a training log, by its first names, though it cannot be parsed

    def __iter__(self) -> Iterator[Row]:
        start = _START.match(self._head)
        found = start if start and start["list"] else _HISTORY.search(self._head)
        for line, entry in self._list(found.end()) if found else self._document() or self._lines():
            if type(entry) is not dict:
                raise LogError('expected an object such as {"step": 1, "loss": 2.5}.', line)
            yield line, self._wanted(entry, "", _DEPTH)

    def _wanted(self, entry: dict[str, Any], prefix: str, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        names = self._names
        for key, value in entry.items():
            kind, name = type(value), prefix + key
            if kind is dict:
                if depth and len(name) < NAME_LIMIT:
                    values.update(self._wanted(value, f"{name}/", depth - 1))
            elif kind is not list:
                if names[name]:
                    values[name] = value
            elif names.meaning(name) and names[name]:
                lone = len(value) == 1 and type(value[0]) not in (list, dict)
                values[name] = value[0] if lone else reprlib.repr(value)  # which only a message needs
        return values

    def _document(self) -> list[tuple[int, object]]:
        """The entries of a file that is one object, which all count as being on its first line.

        Empty if the file is to be read as an object a line.
        """
        if _SECOND.search(self._head):
            return []
        pieces, size = [self._head], len(self._head)
        while size <= DOCUMENT_LIMIT and (more := next(self._rest, "")):
            pieces.append(more)
            size += len(more)
        self._rest = chain(pieces[1:], self._rest)
        text = "".join(pieces)
        start = _SKIPPED.match(text).end()  # type: ignore[union-attr]
        try:
            document, end = _decode(text, start)
        except (ValueError, RecursionError) as error:
            fault = getattr(error, "pos", start)
            if _SECOND.search(text) and "\n" not in text[start:fault]:
                return []
            self.recognised = self._names.judges(set(_KEY.findall(self._head)))
            if size > DOCUMENT_LIMIT:
                raise LogError(
                    f"one JSON object is larger than the limit of {DOCUMENT_LIMIT:,} characters. "
                    "Save it as CSV, JSON Lines or a list of objects, which may be of any length."
                ) from None
            raise LogError(f"this is not JSON ({_cause(error)}).", 1 + text.count("\n", 0, fault)) from None
        if _SKIPPED.fullmatch(text[end:] + "\n") and (entries := entries_of(document, self._names)):
            return [(1, entry) for entry in entries]
        if "\n" in text[start:end]:
            raise LogError(f"this JSON object is no log. {_EXPECTED}", 1 + text.count("\n", 0, start))
        return []

    def _lines(self) -> Iterator[tuple[int, object]]:
        source = lines(chain([self._head], self._rest))
        for count, line in enumerate(source, 1):
            try:
                text = line.strip(" \t\n\ufeff,")
                entry, end = _decode(text)
                if end < len(text):
                    raise ValueError("more follows the object")
            except (ValueError, RecursionError) as error:
                if is_remark(line):
                    yield count, {}
                    continue
                if count > 1 and only_remarks(source):
                    self.cut = count
                    return
                raise LogError(f"this is not JSON ({_cause(error)}). {_EXPECTED}", count) from None
            yield count, entry

    def _list(self, at: int) -> Iterator[tuple[int, object]]:
        text, line, counted = self._head, 1, 0
        waited = 0  # characters that were read since the last entry
        while True:
            at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if text.startswith("]", at):
                return
            try:
                entry, at = _decode(text, at)
            except (ValueError, RecursionError) as error:
                # An entry that is only incomplete has its fault on the last line read so far.
                fault = getattr(error, "pos", at)
                if text.find("\n", fault, len(text.rstrip())) >= 0 or isinstance(error, RecursionError):
                    where = line + text.count("\n", at, fault)
                    raise LogError(f"this is not JSON ({_cause(error)}).", where) from None
                if len(text) - at > LINE_LIMIT or waited > 2 * LINE_LIMIT:
                    problem = f"is not JSON, or is longer than the limit of {LINE_LIMIT:,} characters"
                    raise LogError(f"an entry {problem}.", line) from None
                if more := next(self._rest, ""):
                    text, at, counted, waited = text[at:] + more, 0, 0, waited + len(more)
                    continue
                if "]" in text[fault:]:
                    raise LogError(f"this is not JSON ({_cause(error)}).", line) from None
                self.cut = line
                return
            waited = 0
            yield line, entry


def _cause(error: Exception) -> str:
    return "nested too deeply" if isinstance(error, RecursionError) else str(getattr(error, "msg", error))
