"""The figures in one line that a training program printed."""

import re
from typing import Any

from gradlens_otel.history.logs.names import JUDGED, TRAINING, is_held_out, meaning, words

LONGEST = 8000  # characters of a line that are looked at
_MAY_HOLD = re.compile(r"loss|cost|epoch|rew|return|norm|iteration|%\|", re.IGNORECASE)
_NOISE = re.compile(
    r"\x1b\[[\d;?]*[A-Za-z]|\x08+|(?<![\d.])\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?|\b(?:INFO|DEBUG|WARNING)\b"
    r"|\b(?:tensor|np\.float\d+)\(|[\w/.]{1,80}\.py\b(?::\s*\d+)?|(?<![\w.])\d{1,3}(?=%\|)"
)
_PROSE = re.compile(
    r"\b((?:\w{1,40} ){1,3})(?:at|after|for) ((?:step|epoch|iteration) \d+):|(?<=loss) is(?= )", re.IGNORECASE
)
# Atomic groups, since Python before 3.11.5 matches a possessive repeat of a group wrongly.
_NAME = r"[^\W\d](?>(?:[\w/@.]|-(?=[^\W\d])){0,80})"
_TOKEN = re.compile(
    rf"""(?<![\w.])(?P<name>{_NAME}(?>(?:\ (?!(?:nan|inf)\b(?!\ iter)){_NAME}){{0,5}})(?:\ ?\(\w+\))?)['"]?
        (?:(?P<sign>\s{{0,40}}[:=]\s{{0,40}}|\s{{1,40}}|(?=\[))['"\[\#]?\s{{0,9}}
           (?P<value>[-+]?(?:\d{{1,3}}(?:,\d{{3}})+(?![\d.])|\d*\.?\d+(?:e[-+]?\d+)?|(?:nan|inf)\b))
           (?:\s*/\s*\d+)?(?P<ms>\s?ms\b)?)?
      | (?P<open>[\[(|])\s{{0,9}}(?P<count>\d+)\s?/\s{{0,9}}(?P<total>\d+)""",
    re.VERBOSE | re.IGNORECASE,
)
_OPENS = re.compile(r" \[ *\d+/")
_SPOKEN = {"loss", "lr", "norm", "time", "dt", "acc", "accuracy", "mfu", "ppl", "reward", "return", "scale"}
_COUNTS = {"step": "step", "steps": "step", "iter": "step", "iteration": "step", "batch": "step"}
_COUNTS |= {"global_step": "step", "epoch": "epoch", "episode": "episode"}


def cleaned(line: str) -> str:
    """Without colours and logging's prefix; empty if it can hold nothing of use."""
    if not _MAY_HOLD.search(line, 0, LONGEST):
        return ""
    return _PROSE.sub(r"\2\t\1:", _NOISE.sub("\t", line[:LONGEST])).replace("\t:", ":")


def figures(line: str) -> dict[str, Any]:
    """By name. A bare count such as [10/500] is the `progress`, and a held-out figure's name says so."""
    found: dict[str, Any] = {}
    held_out = False
    for token in _TOKEN.finditer(line):
        if (name := token["name"]) is None:
            if not held_out:
                if "progress" in found:  # as in [3/25][10/500]
                    found.setdefault("epoch", found["progress"])
                found["progress"], found["of"] = token["count"], token["total"]
            continue
        said, value = name.lower().replace("(", " ").replace(")", "").split(), token["value"]
        for word in said:
            held_out = word not in TRAINING and (held_out or (word.isalpha() and is_held_out(word)))
        if value is None:
            continue
        value = value.replace(",", "")
        last = "epoch" if said[0] == "epoch" and "(" in name else said[-1]
        if said == ["train"] and value.isdigit() and _OPENS.match(line, token.end()):
            # As in Train: 5 [50/2502].
            last = "epoch"
        if last in _COUNTS and value.isdigit() and "per" not in said:
            if last != "batch" or not held_out:
                found.setdefault(_COUNTS[last], value)
        elif "best" not in said and (token["sign"].strip() or _is_spoken(name, value)):
            role = (meaning(name) or (None,))[0]
            if token["ms"] and last in ("time", "dt"):
                name = "step time (ms)"
            elif held_out and role not in ("lr", "epoch") and not is_held_out(name):
                name = name if TRAINING.intersection(words(name)) else f"val/{name}"
            found.setdefault(name, value)
    return found


def states_a_figure(line: str) -> bool:
    return any((meaning(name) or (None,))[0] in JUDGED for name in figures(cleaned(line)))


def _is_spoken(name: str, value: str) -> bool:
    """Without a colon, "loss 2.5" is a figure, and "loss fell to 2.5" and "loss 1" are not."""
    own = words(name)
    return bool(own) and own[-1] in _SPOKEN and len(name.split()) <= 3 and not value.isdigit()
