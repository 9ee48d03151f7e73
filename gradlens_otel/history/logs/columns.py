"""Which of a log's names is the step, the training loss, and so on."""

from collections.abc import Collection, Mapping, Sequence

from gradlens_otel.bounds import shown
from gradlens_otel.config import suggestion
from gradlens_otel.history.logs.names import (
    JUDGED,
    NAME_LIMIT,
    NAMES_KEPT,
    TRAINING,
    Figure,
    Role,
    meaning,
    words,
)
from gradlens_otel.history.logs.numbers import is_missing
from gradlens_otel.history.logs.source import LogError, Row

OTHERS_LIMIT = 200  # figures whose names say nothing to us; an export may have one for each weight


class WantedColumns(dict[str, bool]):
    """Says of any name whether it is read, and then chooses among those that may be one figure."""

    def __init__(self, given: Mapping[Figure, str], metrics: Collection[str] = ()) -> None:
        super().__init__()
        self.candidates: dict[str, tuple[Role, int]] = {}
        self.given, self.metrics = given, metrics
        self._roles: set[Role] = set()  # that have a candidate
        self._others = 0

    def __missing__(self, name: str) -> bool:
        if (found := self.meaning(name)) is None:
            self._others += 1
            wanted = self._others <= OTHERS_LIMIT and len(name) <= 200
        elif wanted := len(self.candidates) < NAMES_KEPT:
            self.candidates[name] = found
            self._roles.add(found[0])
        if wanted or (len(self) < NAMES_KEPT and len(name) < NAME_LIMIT):
            self[name] = wanted
        return wanted

    def meaning(self, name: str) -> tuple[Role, int] | None:
        metric = name.rpartition(" - ")[2]
        for figure, given in self.given.items():
            if given.strip().casefold() in (name.casefold(), metric.casefold()):
                return figure, int(name != given)
        found = meaning(name)
        if found and (found[0] in self.given or (found[0] in ("part", "error") and "loss" in self.given)):
            found = None
        return found or (("score", 0) if metric in self.metrics else None)

    def judges(self, names: Collection[str]) -> bool:
        """Whether a run can be judged by any of these."""
        roles = {found[0] for name in names if (found := self.meaning(name))}
        return bool(roles & JUDGED or ("error" in roles and roles & {"step", "epoch"}))

    def of(self, role: Role) -> list[str]:
        """The best spellings first."""
        found = self.candidates
        return sorted((name for name in found if found[name][0] == role), key=lambda name: found[name][1])

    def choose(self, role: Role, rows: Sequence[Row]) -> str | None:
        """The best name for a figure. One that is logged more often beats a summary, such as an epoch's."""
        if role not in self._roles:
            return None
        scores = {}
        for name in self.of(role):
            filled = sum(not is_missing(values.get(name)) for _, values in rows)
            scores[name] = (not filled, self.candidates[name][1], -filled, TRAINING.isdisjoint(words(name)))
        best = min(scores, key=scores.__getitem__)
        tied = (name for name, score in scores.items() if score == scores[best])
        rivals = [one for one in tied if any(str(row.get(one)) != str(row.get(best)) for _, row in rows)]
        if rivals and (role == "grad-norm" or (role == "loss" and scores[best][1] < 2)):
            raise LogError(f"{_listed([best, *rivals])} could each be the {role}. Choose with --{role}.")
        return best

    def check(self) -> None:
        """Raise unless all that was asked for is there, and something to judge."""
        for figure, name in self.given.items():
            if figure not in self._roles:
                hint = suggestion(name, list(self)[:50])
                raise LogError(f"there is no column {shown(name)} for --{figure}. {hint}")
        if not self.judges(self.candidates):
            among = f" among {_listed(list(self))}" if self else ""
            remedy = "Name one with --loss, --grad-norm or --objective."
            raise LogError(f"found no loss, gradient norm or reward{among}. {remedy}")


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:60]}"' for name in names[:20]) + ", ..." * (len(names) > 20)
