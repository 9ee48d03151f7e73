"""Numbers as programs and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

_MISSING = {"", "-", "--", "n/a", "#n/a", "na", "<na>", "none", "null", "no log"}
_WRAPPED = re.compile(r"(?:tensor|array|np\.float\d+)\(\[?(.*?)\]?(?:, \w+=.*)?\)", re.IGNORECASE)
_GAPS = re.compile(r"(?<=\d)[\s'\u2019\ufffd](?=\d{3}(?!\d))")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_LONGEST = 256  # characters; the patterns are slow on long text, which is no number
_OTHER = {".": ",", ",": "."}


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _MISSING)


def is_number(text: str) -> bool:
    try:
        return number(text, ".") is not None
    except ValueError:
        return False


def number(value: object, decimal: str | None) -> float | None:
    """None if nothing was logged. Raises ValueError with the end of a sentence about the value.

    `decimal` is the file's decimal mark, if known. It settles 1,234 and 1.234; all else speaks for itself.
    """
    if is_missing(value):
        return None
    text = _plain(str(value))
    mark = _own_mark(text)
    if mark is None and "," in text and decimal is None:
        raise ValueError("which may have a decimal comma or a thousands comma. Say which with --decimal.")
    mark = mark or decimal or "."
    whole, point, fraction = text.partition(mark)
    if _GROUPED[_OTHER[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER[mark], "")
    try:
        return float(f"{whole}.{fraction}" if point else whole)
    except ValueError:
        raise ValueError("which is not a number. Empty cells, nan and inf are fine.") from None


def marks_in(values: Iterable[object]) -> list[str | None]:
    """The decimal mark that each text shows."""
    return [_own_mark(_plain(value)) for value in values if isinstance(value, str)]


def commonest(marks: list[str | None]) -> str | None:
    return max(".,", key=marks.count) if any(marks) else None


def _plain(text: str) -> str:
    if len(text := text.strip()) > _LONGEST:
        return ""
    text = unicodedata.normalize("NFKC", text).strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1]
    return _GAPS.sub("", text).replace("\u2212", "-").replace("\u221e", "inf")


def _own_mark(text: str) -> str | None:
    last = max(text.rfind("."), text.rfind(","))
    if last < 0:
        return None
    mark = text[last]
    if not _GROUPED[mark].fullmatch(text):
        return mark
    return _OTHER[mark] if text.count(mark) > 1 else None
