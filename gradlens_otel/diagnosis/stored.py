"""Explains a stored run, with what all of its ranks saw."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gradlens_otel.checkpoints.advice import agreed
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.diagnosis.explanation import Explanation, explain
from gradlens_otel.diagnosis.sighted import MOST_MINOR, is_worth_telling, of_ranks
from gradlens_otel.diagnosis.verdict import RankStatus, verdict_of
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.life import is_frozen
from gradlens_otel.history.store.reader import Reader, StoredIncident, rank_files
from gradlens_otel.history.store.schema import STEPS, StoreError
from gradlens_otel.history.store.tables import EMPTY
from gradlens_otel.records import Checkpoint, Failure, Verdict

_SAME_ONSET = 10  # steps by which ranks may differ over one fault
_CLOCKS_APART = 60  # seconds; a file that ended before that is left from an older run of the same name
_LATEST = 50


class Seen(NamedTuple):
    """An incident as the lowest rank that had it tells it, and as each rank that had it does."""

    reader: Reader
    stored: StoredIncident
    ranks: dict[int, StoredIncident]


def peers_of(reader: Reader) -> list[Reader]:
    """The other ranks that can be read. An attempt that was followed by others stands alone."""
    if reader.attempt.world_size == 1 or any(
        one.last_step for one in reader.attempts[reader.attempt.number :]
    ):
        return []
    peers, began = (
        [],
        min(reader.chain[0].started, reader.attempt.updated),
    )  # the clock may have been set back
    for rank, path in rank_files(reader.path.parent).items():
        if rank != reader.attempt.rank and rank < reader.attempt.world_size:
            with suppress(StoreError):
                if (peer := Reader(path)).attempt.updated > began - _CLOCKS_APART:
                    peers.append(peer)
    return peers


def incidents_of(reader: Reader, peers: list[Reader]) -> list[Seen]:
    """The reader's own, then those above info that only other ranks had."""
    seen = [Seen(reader, one, {reader.attempt.rank: one}) for one in reader.incidents()]
    serious = [one for one in seen if one.stored.incident.severity != "info"]
    for peer in peers:
        with suppress(StoreError):
            for one in (one for one in peer.incidents() if one.incident.severity != "info"):
                same = next((known for known in serious if _is_same(known, one, peer.attempt.rank)), None)
                if same is None:
                    same = Seen(peer, one, {})
                    seen.append(same)
                    serious.append(same)
                same.ranks[peer.attempt.rank] = one
    return seen


def checkpoints_of(reader: Reader, peers: list[Reader]) -> list[Checkpoint]:
    """Those of the lowest rank that saves any, as all ranks judge them. This looks at their files."""
    readers = sorted((reader, *peers), key=lambda one: one.attempt.rank)
    saving = [one for one in readers if one.stored_checkpoints]
    return agreed(saving[0].saved, [one.stored_checkpoints for one in saving[1:]]) if saving else []


def stored_verdict(
    reader: Reader, peers: list[Reader], seen: list[Seen], paths: bool = True, checkpoint: bool = False
) -> Verdict:
    """Only with `checkpoint` is that field filled in: its path is absolute, and finding it takes time."""
    own = reader.attempt
    # A rank that ended before this one began is of an earlier attempt.
    attempts = [own, *(one.attempt for one in peers if one.attempt.updated >= min(own.started, own.updated))]
    ranks = [_status_of(one) for one in sorted(attempts, key=lambda one: one.updated)]
    if unread := _unreadable_rank(reader, peers):
        ranks.append(_status_of(own)._replace(unknown_reason=f"The file of rank {unread} cannot be read."))
    rank_status = _status_of(own)
    if checkpoint or any(one.state in ("failed", "lost") for one in ranks):
        rank_status = rank_status._replace(checkpoints=checkpoints_of(reader, peers))
    verdict = verdict_of(rank_status, [one.stored.incident for one in seen], ranks, paths=paths)
    if (
        verdict.level == "healthy"
        and own.state != "running"
        and any(one.restart_cause for one in reader.chain)
    ):
        verdict = replace(verdict, headline="No trouble is left")
    detail = f"{verdict.detail} {own.not_restarted or ''}".strip()
    verdict = replace(verdict, detail=detail, checkpoint=verdict.checkpoint if checkpoint else None)
    frozen = min(filter(is_frozen, attempts), key=lambda one: one.updated, default=None)
    if frozen is None or verdict.level == "critical":
        return verdict
    minutes = (time.time() - frozen.updated) / 60
    headline = f"The run has been silent for {minutes:,.0f} minutes"
    return Verdict("critical", headline, frozen.doubt or "", checkpoint=verdict.checkpoint)


def explain_stored(seen: Seen) -> Explanation:
    reader, (_, incident, facts) = seen.reader, seen.stored
    latest = EMPTY
    if incident.resolved_step is None and (last := reader.stepped.last_step) is not None:
        latest = reader.not_redone(STEPS, span=(last - _LATEST + 1, last))
    own = {rank: off for rank, one in seen.ranks.items() if (off := one.facts.get("own_loss")) is not None}
    recording, ended = reader.recording(incident.number), reader.stepped.state != "running"
    facts = {
        **facts,
        **of_ranks([one.facts for one in seen.ranks.values()]),
        "ranks": reader.attempt.world_size,
    }
    if incident.kind == "nonfinite":
        notes = (one.notes.get(f"step {incident.step}") for one in reversed(reader.chain))
        facts["second_look"] = next(filter(None, notes), None)
    told = explain(
        Evidence(incident, facts, recording, latest, reader.attempt.rank, own, ended), reader.path.parent
    )
    if (
        told.batch and told.batch.path and not os.path.exists(told.batch.path)
    ):  # it has made room for later ones
        return replace(told, batch=replace(told.batch, path=None))
    return told


def minor_of(reader: Reader, peers: list[Reader]) -> list[Seen]:
    """The last spikes and skipped updates, on any rank, whose batch or operation is known."""
    found = []
    for one in (reader, *peers):
        with suppress(StoreError):
            worth = (stored for stored in one.incidents() if is_worth_telling(stored.incident, stored.facts))
            found += [Seen(one, stored, {one.attempt.rank: stored}) for stored in worth]
    return sorted(found, key=lambda one: one.stored.incident.step)[-MOST_MINOR:]


def notes_of(reader: Reader, peers: list[Reader]) -> list[str]:
    """One for each topic, from the latest attempt of the lowest rank that has one."""
    readers = sorted((reader, *peers), key=lambda one: -one.attempt.rank)
    return list(
        {topic: note for one in readers for each in one.chain for topic, note in each.notes.items()}.values()
    )


def _status_of(attempt: Attempt) -> RankStatus:
    failure = Failure(attempt.error_type, attempt.error_message or "") if attempt.error_type else None
    where = (attempt.rank, attempt.host)
    return RankStatus(attempt.state, attempt.last_step, *where, failure, attempt.doubt, heard=attempt.updated)


def _unreadable_rank(reader: Reader, peers: list[Reader]) -> str | None:
    read = {one.attempt.rank for one in (reader, *peers)}
    for rank, path in rank_files(reader.path.parent).items() if reader.attempt.world_size > 1 else ():
        if rank not in read and rank < reader.attempt.world_size:
            try:
                Reader(path)
            except StoreError:
                return str(rank)
    return None


def _is_same(known: Seen, other: StoredIncident, rank: int) -> bool:
    one = known.stored.incident
    near = abs(one.step - other.incident.step) <= _SAME_ONSET
    return near and one.kind == other.incident.kind and rank not in known.ranks
