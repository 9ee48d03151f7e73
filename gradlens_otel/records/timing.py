"""What is known of a run's speed, beside the seconds of its parts."""

from collections.abc import Mapping
from typing import NamedTuple


class Recompiles(NamedTuple):
    """How often torch.compile has compiled a function again."""

    times: int = 0
    reason: str = ""  # torch's own, for the last time
    gave_up: bool = False  # at its limit

    def after(self, earlier: "Recompiles | None") -> "Recompiles":
        times, reason, gave_up = earlier or Recompiles()
        return Recompiles(times + self.times, self.reason or reason, self.gave_up or gave_up)

    def __str__(self) -> str:
        count = "once" if self.times == 1 else f"{self.times:,} times"
        told = [f"torch.compile compiled again {count}."] * (self.times > 0)
        told += ["It hit its limit of recompilations, and falls back to eager mode."] * self.gave_up
        return " ".join(told + [f"Its last reason: {self.reason}."] * bool(self.reason))


class Loader(NamedTuple):
    """How a DataLoader is set up."""

    workers: int
    persistent: bool = False
    pinned: bool = False


class TimeFacts(NamedTuple):
    """What advice on a run's speed rests on, beside the seconds of its parts."""

    steps: int = 0  # that were timed
    seconds: float = 0.0  # of those
    epoch_start: float = 0.0  # of the wait for data
    padding: float = 0.0
    positions: float = 0.0  # in the batches of text, with their padding
    recompile_count: int = 0
    recompile_reason: str = ""
    gave_up: bool = False
    workers: int = -1  # of the DataLoader, if there is one
    persistent: bool = False
    pinned: bool = False
    on_gpu: bool = False
    cores: float = 1.0
    rolls_out: bool = False  # it is reinforcement learning

    @classmethod
    def of(cls, stored: Mapping[str, float | str]) -> "TimeFacts":
        return cls(*(type(usual)(stored.get(name, usual)) for name, usual in cls._field_defaults.items()))

    @property
    def recompiles(self) -> Recompiles:
        return Recompiles(self.recompile_count, self.recompile_reason, self.gave_up)
