"""Which of a log's names is the step, the training loss, and so on."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

from gradlens_otel.bounds import shown
from gradlens_otel.config import suggestion
from gradlens_otel.history.logs.numbers import is_missing
from gradlens_otel.history.logs.source import LogError, Row

# Each is also the flag that names its column, but for `split`, which says whether a row is from training.
Figure: TypeAlias = Literal["step", "loss", "grad-norm", "lr", "step-time", "split"]

NAME_LIMIT = 1000  # characters; a longer name is no figure's
_NAMES_KEPT = 10_000
_HELD_OUT = re.compile(r"val|valid\w*|eval\w*|test\w*|dev|holdout|held|heldout|ood|[ve]loss|val\w*loss")
_TRAINING = {"train", "training", "trn", "tr"}
_FILLER = _TRAINING | {"trainer", "metrics", "metric", "optim", "optimizer", "charts", "stats", "inner"}
_NOT_A_LOSS = {"scale", "scaler", "weight", "coef", "coeff", "std", "var", "min", "max", "best", "vs", "time"}

# A name's words, less the filler, joined by spaces. For each figure, an earlier pattern wins.
_PATTERNS: dict[Figure, tuple[str, ...]] = {
    "step": (
        r"global ?steps?",
        r"(current |num )?(steps?|iters?|iterations?|updates?)( num| number| no| id| idx)?",
        r"it|itr|batch( idx| num)?",
    ),
    "loss": (
        r"(step |batch |iter )?(train(ing)?)?loss( step| batch| iter| value)?",
        r"(loss(es)? )?(total|lm|reduced|global avg) loss( step)?|loss total",
        r"(\w+ )*loss(es)?( \w+)*",
    ),
    "grad-norm": (
        r"(global |total )?(l2 )?(grad(ient)?s? ?(l2 )?norm|gnorm)( total| global| l2)?( step)?",
        r"grad 2( 0)? norm total( step)?|l2 norm grad global|total norm|norm",
        r"(pre ?clip|unclipped) grad norm|grad norm (pre ?clip|before clip(ping)?)",
    ),
    "lr": (r"lr|learning ?rate", r"(lr|learning rate)( (?!momentum|weight|decay)\w+)+"),
    "step-time": (
        r"(step|iter|iteration|batch) (time|duration|seconds)( s| sec| seconds| ms)?",
        r"(s|sec|secs|seconds|ms|time) per (step|iter|iteration)|(step|dt) ms",
    ),
    "split": (r"split|mode|phase|stage|subset|set|type|event",),
}
_ANY_PATTERN = re.compile("|".join(pattern for some in _PATTERNS.values() for pattern in some))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=256)
def is_held_out(name: str) -> bool:
    return any(_HELD_OUT.fullmatch(word) for word in words(name))


@lru_cache(maxsize=_NAMES_KEPT)
def meaning(name: str) -> tuple[Figure, int] | None:
    """The figure that a name stands for, and how far down the list of its spellings it is."""
    run, _, metric = name.rpartition(" - ")  # Weights & Biases puts the run's name first
    parts = [word for word in words(metric) if word not in _FILLER]
    if not _ANY_PATTERN.fullmatch(" ".join(parts)) or is_held_out(metric) or _HELD_OUT.fullmatch(run.lower()):
        return None
    for figure, patterns in _PATTERNS.items():
        for rank, pattern in enumerate(patterns):
            if re.fullmatch(pattern, " ".join(parts)) and not _NOT_A_LOSS.intersection(
                parts if figure == "loss" else ()
            ):
                return figure, rank + ("epoch" in parts)
    return None


class WantedColumns(dict[str, bool]):
    """Says of any name whether it may be a figure, and then chooses among those that may."""

    def __init__(self, given: Mapping[Figure, str]) -> None:
        super().__init__()
        self.candidates: dict[str, tuple[Figure, int]] = {}
        self._figures: set[Figure] = set()  # that have a candidate
        self._given = given

    def __missing__(self, name: str) -> bool:
        found = self.meaning(name)
        if found is not None and len(self.candidates) < _NAMES_KEPT:
            self.candidates[name] = found
            self._figures.add(found[0])
        if len(self) < _NAMES_KEPT and len(name) < NAME_LIMIT:
            self[name] = found is not None
        return found is not None

    def meaning(self, name: str) -> tuple[Figure, int] | None:
        for figure, given in self._given.items():
            if name.casefold() == given.strip().casefold():
                return figure, int(name != given)
        found = meaning(name) if len(name) <= 200 else None
        return None if found is None or found[0] in self._given else found

    def choose(self, figure: Figure, rows: Sequence[Row]) -> str | None:
        """The best name for a figure. One that is logged more often beats a summary, such as an epoch's."""
        if figure not in self._figures:
            return None
        scores = {}
        for name, (meant, rank) in self.candidates.items():
            if meant == figure:
                filled = sum(not is_missing(values.get(name)) for _, values in rows)
                scores[name] = (not filled, rank, -filled, _TRAINING.isdisjoint(words(name)))
        best = min(scores, key=scores.__getitem__)
        rivals = [
            name
            for name, score in scores.items()
            if score[:2] == scores[best][:2]
            and (score == scores[best] or score[1] > 1 or _run(name) != _run(best))
            and any(str(values.get(name)) != str(values.get(best)) for _, values in rows)
        ]
        if rivals and figure in ("loss", "grad-norm"):
            raise LogError(f"{_listed([best, *rivals])} could each be the {figure}. Choose with --{figure}.")
        return best

    def check(self, chosen: Mapping[Figure, str]) -> None:
        """Raise unless all that was asked for is there, and something to judge."""
        for figure, name in self._given.items():
            if figure not in chosen:
                raise LogError(
                    f"there is no column {shown(name)} for --{figure}. {suggestion(name, list(self)[:50])}"
                )
        if "loss" not in chosen and "grad-norm" not in chosen:
            among = f" among {_listed(list(self))}" if self else ""
            raise LogError(
                f"found no training loss or gradient norm{among}. Name one with --loss or --grad-norm."
            )


def _run(name: str) -> str:
    return name.rpartition(" - ")[0]


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:60]}"' for name in names[:20]) + ", ..." * (len(names) > 20)
