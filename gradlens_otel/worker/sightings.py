"""Turns the training thread's looks into facts, which the incidents of those steps take up."""

import io
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from gradlens_otel.collectors.origin.looks import Glimpse, Look
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.records import ODDITIES, BadBatch, Identity, Incident
from gradlens_otel.worker.odd_rows import OddRows
from gradlens_otel.worker.storing.feeder import StoreFeeder
from gradlens_otel.worker.storing.retracing import digest_of

_MOST_LISTED = 1024  # rows or indices
_MOST_UNSAVED = 4  # earlier batches that wait for an incident, since a spike opens only once it is over


_Found = tuple[BadBatch, dict[str, torch.Tensor] | None]  # with its content, for `save_batches`


class Sightings:
    def __init__(self, detection: Detection, feeder: StoreFeeder, identity: Identity) -> None:
        self._detection, self._feeder, self._identity = detection, feeder, identity
        self._rows = OddRows()
        self._huge: tuple[int, _Found] | None = None  # the last of the unusual steps since such a batch
        self._unsaved: dict[str, dict[str, torch.Tensor]] = {}  # by the file's name

    def add(self, looks: Sequence[Look]) -> list[Incident]:
        """Gives the incidents that had opened before their step's look came, and now say more."""
        changed = []
        for old in list(self._unsaved)[:-_MOST_UNSAVED]:
            del self._unsaved[old]
        for look in looks:
            self._feeder.retracing.add(look)
            facts = self._facts(look) if look.unusual else {}
            changed += self._detection.incident_tracker.sighted(look.step, facts)
            if not look.nonfinite and "batch" not in facts:
                for batch in look.batches:
                    self._rows.learn(batch)
        return changed

    def save(self, incident: Incident) -> None:
        """Only a batch that an incident names is written."""
        name = self._detection.incident_tracker.facts_of(incident).get("batch", {}).get("path")
        if (content := self._unsaved.pop(name, None)) is not None:
            torch.save(content, file := io.BytesIO())
            self._feeder.add_file(name, file.getvalue())

    def _facts(self, look: Look) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if look.nonfinite:
            facts = {"digest": digest_of(look), "loss_before": look.loss_before}
            facts |= {"finite_batch": kind} if (kind := _finite_batch(look)) else {}
        told = []
        if look.operation is not None:
            facts["operation"] = look.operation._asdict()
        if (found := self._following(look, self._batch(look))) is not None:
            batch, content = found
            if content:
                name = f"batches/rank-{batch.rank}-step-{batch.step}-{digest_of(look)}.pt"
                batch, self._unsaved[name] = replace(batch, path=name), content
            facts["batch"] = asdict(batch)
            told += [batch.told(self._identity.world_size > 1)] * bool(batch.rows)
        if look.operation is not None and not (found and found[0].how == ODDITIES[0]):
            told.insert(0, str(look.operation))
        return facts | {"sighting": " ".join(told)} if told else facts

    def _following(self, look: Look, found: _Found | None) -> _Found | None:
        """A huge row may set off a blow-up that takes some steps to overflow, none of which is calm."""
        last, huge = self._huge if self._huge and self._huge[0] == look.step - 1 else (0, None)
        if found and found[0].rows:
            self._huge = (look.step, found) if found[0].how == "huge" else None
            return found
        self._huge = (last + 1, huge) if huge and not look.nonfinite else None
        return huge if huge and look.nonfinite else found

    def _batch(self, look: Look) -> _Found | None:
        """A loader's batch comes before what the model was fed, since it has the places in the dataset."""
        rank = self._identity.rank
        odd = [(found, batch) for batch in look.batches if (found := self._rows.find(batch))]
        if odd:
            found, batch = min(odd, key=lambda pair: (not pair[1].loaded, pair[0].gravity))
            rows, indices = found.rows[:_MOST_LISTED], batch.indices
            if indices is not None and len(indices) == _count(batch) and batch.ordered:
                indices = tuple(indices[row] for row in rows)
            how = ODDITIES[found.gravity]
            return BadBatch(
                look.step, rank, rows, indices and indices[:_MOST_LISTED], how, found.tensor
            ), batch.content
        loaded = [one for one in look.batches if one.loaded]
        if not (look.own and look.batches) or (loaded and not look.sure):
            return None
        whole = loaded or look.batches
        known = all(one.indices is not None for one in whole)
        indices = (
            tuple(index for one in whole for index in one.indices or ())[:_MOST_LISTED] if known else None
        )
        content = {
            f"{place}/{key}" if len(whole) > 1 else key: tensor
            for place, one in enumerate(whole)
            for key, tensor in (one.content or {}).items()
        }
        return BadBatch(look.step, rank, (), indices), content


def _finite_batch(look: Look) -> str | None:
    """If all that was seen of the step's data is finite: whether that is a loader's, or what the model was fed."""
    seen = [rows for batch in look.batches for rows in batch.tensors]
    if not (look.own and look.sure and seen and all(batch.tensors for batch in look.batches)):
        return None
    if not all(np.isfinite(rows.values.reshape(3, -1)[:2]).all() for rows in seen):
        return None
    return "loaded" if any(batch.loaded for batch in look.batches) else "fed"


def _count(batch: Glimpse) -> int:
    return len(batch.tensors[0].values) // 3
