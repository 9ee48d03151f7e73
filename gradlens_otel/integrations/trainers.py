"""What a framework's trainer shows of its training, found without importing the framework."""

import re
from collections.abc import Mapping
from typing import Any

from gradlens_otel.catalog import Training
from gradlens_otel.torch_access.stacks import callers_variable

_POLICIES = re.compile(r"\w*(GRPO|RLOO|PPO|PPOv2|OnlineDPO|SDPO)Trainer")
_PAIRS = re.compile(r"(DPO|Reward)Trainer")  # which stack the chosen answers on the rejected ones
_MEASURED = ("loss", "grad_norm", "learning_rate")  # by the monitor; the Trainer's mean hides NaN


def calling_trainer() -> Any:
    """Callbacks are shown neither the Trainer, nor its batches, nor its loss."""
    return callers_variable(
        "self",
        lambda code: code.co_name == "train" and code.co_varnames[:1] == ("self",),
        lambda owner: hasattr(owner, "training_step"),
    )


def steps_done() -> int | None:
    """The count of the Hugging Face or Lightning trainer that is making a step, without that step."""
    if (trainer := calling_trainer()) is not None:
        return int(trainer.state.global_step)
    epochs = callers_variable("self", lambda code: code.co_qualname == "_TrainingEpochLoop.advance")
    return None if epochs is None else int(epochs._batches_that_stepped)


def training_of(trainer: object) -> Training | None:
    """A subclass of the user's may train in any way, so only a policy's trainer says."""
    return "reinforcement" if _is_one_of(trainer, _POLICIES) else None


def rows_for_each(trainer: object) -> int:
    return 2 if _is_one_of(trainer, _PAIRS) else 1


def metrics_in(logs: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in logs.items() if name not in _MEASURED}


def _is_one_of(trainer: object, names: re.Pattern[str]) -> bool:
    return any(
        kind.__module__.startswith("trl.") and names.fullmatch(kind.__name__)
        for kind in type(trainer).__mro__
    )
