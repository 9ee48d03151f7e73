"""Limits on the size and nesting of settings. They hold before anything is parsed in full, or validated."""

import hashlib
import os
import re
import reprlib
import stat
import time
import tomllib
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import charset_normalizer
import yaml

MOST_BYTES = 262_144  # of a file
MOST_VALUES = 10_000  # with what YAML's aliases and merge keys repeat
MOST_DEPTH = 16
MOST_DIGITS = 30
MOST_CHARACTERS = 8192  # in a setting
NAME_CHARACTERS = 1024
PIPE_SECONDS = 3.0

_TOO_DEEP = f"is nested deeper than the limit of {MOST_DEPTH} levels"
_TOO_MANY = f"holds more than the limit of {MOST_VALUES:,} values"
# tomllib's time and memory grow with the square of a dotted key's parts.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?>(?:[^"\\\n]|\\.)*)"|'[^'\n]*+')[ \t]*+){64}""")

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 80, 80


class PastLimit(ValueError):
    """The message is the rest of a sentence that begins with what was given."""


def shown(value: object) -> str:
    """A value for a message."""
    return clipped(_SHORT.repr(value), 200)


def clipped(text: str, most: int) -> str:
    """Without its middle, since a message begins with the place and ends with the remedy."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def digest(text: str, digits: int) -> str:
    """The start of its SHA-256. Names on the disk hold these, so it must not change."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:digits]


def abbreviated(name: str, most: int) -> str:
    """A long name gives way to its start and a digest, so that different ones stay different."""
    return name if len(name) <= most else f"{name[: most - 13]}~{digest(name, 12)}"


def check(value: object, most_characters: int) -> None:
    """Raises `PastLimit`. A value that holds itself is too deep."""
    values = characters = 0

    def visit(one: object, depth: int) -> None:
        nonlocal values, characters
        if (values := values + 1) > MOST_VALUES:
            raise PastLimit(_TOO_MANY)
        if isinstance(one, str | bytes | os.PathLike):
            if (characters := characters + len(os.fspath(one))) > most_characters:
                raise PastLimit(f"is longer than the limit of {most_characters:,} characters")
        elif isinstance(one, int) and abs(one) >= 10**MOST_DIGITS:
            raise PastLimit(f"has a number of more than the limit of {MOST_DIGITS} digits")
        elif isinstance(one, Mapping | list | tuple | set | frozenset | deque):
            if depth == MOST_DEPTH:
                raise PastLimit(_TOO_DEEP)
            for part in chain.from_iterable(one.items()) if isinstance(one, Mapping) else one:
                visit(part, depth + 1)

    visit(value, 0)


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """A pipe will do, if it ends soon. Raises `OSError`, `UnicodeError` or `PastLimit`."""
    raw, deadline = b"", time.monotonic() + PIPE_SECONDS
    with open(path, "rb", buffering=0, opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
        pipe = stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
        # A pipe also reads as ended until its writer has come.
        while (piece := file.read(most_bytes + 1)) != b"" or (pipe and not raw):
            if piece:
                if len(raw := raw + piece) > most_bytes:
                    raise PastLimit(f"is larger than the limit of {most_bytes:,} bytes")
            elif time.monotonic() > deadline:
                raise PastLimit(f"did not end within the limit of {PIPE_SECONDS:g} seconds")
            else:
                time.sleep(0.01)
    # No further encodings, or a token full of punctuation, or a name with a symbol, may be taken for one.
    return raw.decode(encoding_of(raw)).removeprefix("\ufeff")


def encoding_of(raw: bytes, further: Sequence[str] = ()) -> str:
    """UTF-8, UTF-16 or UTF-32 with its mark, or one of `further`. Raises `UnicodeError` if none fits."""
    # A threshold that nothing reaches, since the usual one is for prose, and takes tables of figures for noise.
    encodings = ["utf_8", "utf_16", "utf_32", *further]
    if (best := charset_normalizer.from_bytes(raw, threshold=100, cp_isolation=encodings).best()) is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or UTF-32. Save it as UTF-8.")
    return best.encoding


def parse_toml(text: str, as_typed: bool = False) -> object:
    """With `as_typed`, 1.10 stays text. Raises `PastLimit`, or another `ValueError`."""
    if _LONG_DOTTED_KEY.search(text):
        raise PastLimit(_TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=(lambda typed: typed) if as_typed else float)
    except RecursionError:
        raise PastLimit(_TOO_DEEP) from None


class _Decimal(yaml.SafeLoader):
    """YAML 1.1 reads 0100 in base 8 and 1:30 in base 60. Here the first is 100, and the second is text."""

    def number(self, node: yaml.ScalarNode) -> object:
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else self.construct_yaml_int(node)


class _AsTyped(yaml.SafeLoader):
    """Numbers, dates and words such as `no` stay text."""

    def text(self, node: yaml.ScalarNode) -> object:
        return self.construct_scalar(node)


for _tag in ("int", "float"):
    _Decimal.add_constructor(f"tag:yaml.org,2002:{_tag}", _Decimal.number)
for _tag in ("int", "float", "bool", "timestamp"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_tag}", _AsTyped.text)


def parse_yaml(text: str, as_typed: bool = False) -> object:
    """Raises `PastLimit`, or another `ValueError`. Neither quotes the text, which may hold a secret."""
    try:
        _check_yaml(text)
        return yaml.load(text, _AsTyped if as_typed else _Decimal)
    except PastLimit:
        raise
    except yaml.MarkedYAMLError as error:
        problem, mark = error.problem or "", error.problem_mark
        if not problem.startswith(("expected", "found character")):  # those quote only punctuation
            problem = re.split("['\"]", problem)[0].strip()
        where = f" (at line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        raise ValueError(problem + where) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    except (ValueError, ArithmeticError, LookupError, AttributeError, TypeError):
        raise ValueError("a number, a date or a tagged value is out of range or wrongly written") from None


def _check_yaml(text: str) -> None:
    """Counts what the text stands for without building it, since a few aliases can stand for billions of values."""
    count = 0
    sizes: dict[str | None, int] = {}  # by anchor
    begun: list[tuple[str | None, int]] = []  # the open collections, each with the count before it
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            begun.append((event.anchor, count))
            sizes[event.anchor] = MOST_VALUES  # for an alias within itself
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = begun.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if len(begun) > MOST_DEPTH + 1:
            raise PastLimit(_TOO_DEEP)
        if count > MOST_VALUES:
            raise PastLimit(_TOO_MANY)
