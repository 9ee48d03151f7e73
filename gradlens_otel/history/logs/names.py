"""What a name in a log stands for."""

import re
from functools import lru_cache
from typing import Literal, TypeAlias

from gradlens_otel.history.held_out import HELD_OUT

Figure: TypeAlias = Literal["step", "loss", "grad-norm", "lr", "step-time"]  # each is also a flag
_OtherRole: TypeAlias = Literal[
    "counter",  # a step, if it proves to count the rows
    "epoch",
    "part",  # one of several losses
    "error",  # the loss, in a log that has steps and no other
    "score",  # a held-out loss or a reward, by which alone a run can be judged
    "split",  # says whether a row is from training
    "scale",
    "skips",
]
Role: TypeAlias = Figure | _OtherRole
JUDGED: frozenset[Role] = frozenset(("loss", "grad-norm", "part", "score"))

NAME_LIMIT = 1000  # characters; a longer name is no figure's
NAMES_KEPT = 10_000
TRAINING = frozenset(("train", "training", "trn", "tr"))
_HELD_OUT = re.compile(rf"{HELD_OUT.pattern}|[ve]loss|val\w*loss")  # also when joined to "loss"
_FILLER = TRAINING | {"trainer", "metrics", "metric", "optim", "optimizer", "charts", "stats", "inner"}
_NOT_A_LOSS = {"scale", "scaler", "weight", "coef", "coeff", "std", "var", "min", "max", "best", "vs", "time"}
_NOT_A_LOSS |= {"fn", "func", "function", "type", "name", "ratio", "gap", "diff", "delta", "change", "ppl"}
_SUMMARY = r"(avg|ave|average|mean|running|smooth(ed)?|ema|moving|epoch|current|raw|total|history|list|per|batch|step)"
_ERROR = r"cost|nll|xent|cross ?entropy|b?ce|r?mse|mae|l[12]|m?logloss|err(or)?"

# A name's words, less the filler, joined by spaces. An earlier pattern wins.
_PATTERNS: dict[Role, tuple[str, ...]] = {
    "step": (
        r"global ?steps?|(time |misc )?total timesteps",
        r"(current |num )?(steps?|iters?|iterations?|updates)( num| number| no| id| idx)?",
        r"it|itr|batch( idx| num)?",
    ),
    "counter": (
        r"(num )?time ?steps?( total)?|progress",
        r"(time )?episodes?( num| number)?|round|update",
        r"index|unnamed 0",
    ),
    "epoch": (r"(current )?epochs?( num| number| no| id| idx)?",),
    "loss": (
        r"(step |batch |iter )?(train(ing)?|tr?)?loss(es)?( step| batch| iter| value)?",
        r"(loss(es)? )?(total|lm|reduced|global avg) loss( step)?|loss (total|loss|all|sum)",
        rf"({_SUMMARY} )*loss(es)?( {_SUMMARY})*",
    ),
    "part": (r"(\w+ )*\w*loss(es)?( \w+)*|(box|cls|dfl) o[mo]",),  # YOLOv10 leaves the word out
    "error": (_ERROR,),
    "score": (r"(\w+ )*(rewards?|returns?|rew|eprewmean)( \w+)*",),
    "grad-norm": (
        r"(global |total )?(l2 )?(grad(ient)?s? ?(l2 )?norm|gnorm)( total| global| l2)?( step)?",
        r"grad 2( 0)? norm total( step)?|l2 norm grad global|total norm|norm",
        r"(pre ?clip|unclipped) grad norm|grad norm (pre ?clip|before clip(ping)?)",
    ),
    "lr": (
        r"lr|learning ?rate",
        r"(lr|learning rate)( (?!momentum|weight|decay)\w+)+|(x )?lr0|epoch learning rate",
    ),
    "step-time": (
        r"(step|iter|iteration|batch) (time|duration|seconds)( s| sec| seconds| ms)?",
        r"(s|sec|secs|seconds|ms|time) per (step|iter|iteration)|(step|dt) ms|elapsed time per iteration m?s",
    ),
    "split": (r"split|mode|phase|stage|subset|set|type|event",),
    "scale": (r"(loss|grad|amp|scaler) scaler?",),
    "skips": (r"number of skipped iterations",),
}
_ORDERED = [
    (role, rank, re.compile(pattern)) for role, some in _PATTERNS.items() for rank, pattern in enumerate(some)
]
# Detectors and segmenters log each term as it enters the total. Other terms may be weighted, or be rivals.
_TERMS = re.compile(
    r"b?box|cls|class|classifier|dfl|obj|objectness|kobj|seg|sem|mask|pose|rle|angle|[gc]?iou|l1|rpn|reg|o[mo]"
)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=256)
def is_held_out(name: str) -> bool:
    return any(_HELD_OUT.fullmatch(word) for word in words(name))


@lru_cache(maxsize=NAMES_KEPT)
def meaning(name: str) -> tuple[Role, int] | None:
    """What a name stands for, and how far down the list of its spellings it is."""
    if len(name) > 200:
        return None
    run, _, metric = name.rpartition(" - ")  # Weights & Biases puts the run's name first
    held_out = is_held_out(metric) or _HELD_OUT.fullmatch(run.lower())
    parts = [word for word in words(metric) if word not in _FILLER]
    text = " ".join(word for word in parts if "loss" in word or not _HELD_OUT.fullmatch(word))
    for role, rank, pattern in _ORDERED:
        if not pattern.fullmatch(text):
            continue
        if role in ("loss", "part", "score"):
            if not _NOT_A_LOSS.intersection(parts):
                return ("score", 0) if held_out else (role, rank)
        elif not held_out:
            return role, rank
    return None


def term(name: str) -> str | None:
    """Which term of a total a loss evidently is, in training and held out alike."""
    own = [word for word in words(name) if word not in {*_FILLER, "loss"} and not _HELD_OUT.fullmatch(word)]
    return " ".join(own) if own and all(map(_TERMS.fullmatch, own)) else None
