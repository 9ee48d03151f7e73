"""The batch and the operation among an incident's facts, and what they say of its cause."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradlens_otel.catalog import RISES
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.records import BadBatch, Facts, Incident, Operation

MOST_MINOR = 20  # incidents at info that are explained
_OF_THE_BATCH = ("bad_batch", "unsafe_operation", "overflow", "not_reproduced", "unknown")
NOT_REPRODUCED = "That points to hardware or a race."


def is_worth_telling(incident: Incident, facts: Facts) -> bool:
    return incident.kind in ("spike", "protection") and "sighting" in facts


def of_ranks(facts: Sequence[Facts]) -> Facts:
    """Those of the rank that saw the most."""

    def seen(one: Facts) -> tuple[bool, ...]:
        return (
            bool(one.get("batch", {}).get("rows")),
            bool(one.get("own_loss")),
            "operation" in one,
            "batch" in one,
        )

    best = max(facts, key=seen)
    names = ("batch", "operation", "own_loss", "finite_batch") if "operation" in best else ("batch",)
    return {name: best[name] for name in names if name in best}


class Sighted(NamedTuple):
    evidence: Evidence
    batch: BadBatch | None
    operation: Operation | None

    @classmethod
    def of(cls, evidence: Evidence, folder: Path | None) -> "Sighted":
        batch, operation = evidence.facts.get("batch"), evidence.facts.get("operation")
        if batch is not None:
            path = str(folder / batch["path"]) if folder and batch["path"] else None
            indices = batch["indices"] and tuple(batch["indices"])
            batch = BadBatch(**batch | {"rows": tuple(batch["rows"]), "indices": indices, "path": path})
        return cls(evidence, batch, operation and Operation(**operation))

    @property
    def layer(self) -> str | None:
        return None if self.operation is None else self.operation.layer

    def causes(self, others: Sequence[str]) -> list[str]:
        """A row of zeros is valid data, which the code should bear. A lasting rise may be a change of the data."""
        if (self.evidence.facts.get("second_look") or "").endswith(NOT_REPRODUCED):
            return ["not_reproduced"]
        if self.batch is None or not self.batch.rows:
            return list(dict.fromkeys(others)) or ["unknown"]
        yields = self.batch.how == "all zero" or (
            self.evidence.incident.kind in RISES and "data_change" in others
        )
        return list(dict.fromkeys([*others, "bad_batch"] if yields else ["bad_batch", *others]))

    def given(self, cause: str) -> "Sighted":
        """Where the weights are to blame, any batch would have failed."""
        innocent = self.batch is not None and not self.batch.rows and cause not in _OF_THE_BATCH
        return self._replace(batch=None) if innocent else self

    def lines(self) -> Iterator[str]:
        """They hold no path, since a page may be shared."""
        if self.batch is not None:
            yield self.batch.told(self.batch.rank > 0 or self.evidence.facts.get("ranks", 1) > 1)
        if self.operation is not None:
            yield str(self.operation)
        if second_look := self.evidence.facts.get("second_look"):
            yield second_look
