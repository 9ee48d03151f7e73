"""A run's verdict. It is worked out here alone, and every surface shows the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gradlens_otel.catalog import KINDS, SEVERITIES, Kind
from gradlens_otel.checkpoints.advice import place_of, to_resume, way_back
from gradlens_otel.failures import ENDED_BY_RUN, is_cut_off
from gradlens_otel.records import Checkpoint, Failure, Incident, Verdict, named

_AT_ONCE = 4.0  # seconds between a rank's writes, within which it is not known which went silent first


class RankStatus(NamedTuple):
    """How far one rank has come."""

    state: str
    last_step: int | None
    rank: int = 0
    host: str = ""
    failure: Failure | None = None
    unknown_reason: str | None = None  # why the absence of incidents proves nothing
    checkpoints: Sequence[Checkpoint] = ()
    heard: float = 0.0  # when it last wrote to its store


def verdict_of(
    own: RankStatus, incidents: Sequence[Incident], ranks: Sequence[RankStatus] = (), *, paths: bool = True
) -> Verdict:
    """`ranks` are all that are known, `own` among them, with the one that ended first at the front."""
    safe = to_resume(own.checkpoints) if paths else None
    path = None if safe is None or safe.file == "missing" else place_of(safe)
    return replace(_verdict(own, incidents, ranks or [own], paths), checkpoint=path)


def _verdict(
    own: RankStatus, incidents: Sequence[Incident], ranks: Sequence[RankStatus], paths: bool
) -> Verdict:
    serious = [one for one in incidents if one.severity != "info"]
    unresolved = [one for one in serious if one.resolved_step is None]
    worst = max(unresolved, key=lambda one: SEVERITIES.index(one.severity), default=None)
    if (ending := _bad_ending(ranks)) is not None:
        detail = ending.detail
        if not any(one.kind == "crash_loop" for one in unresolved):  # where a restart is what keeps failing
            detail += way_back(own.checkpoints, math.inf, None, paths)
        if worst is None:
            return replace(ending, detail=detail)
        return replace(
            ending, detail=f"{detail} An incident was open: {_since(worst)}.", incident=worst.number
        )
    if worst is not None:
        detail = "" if own.state == "running" else f"The run ended {_when(own)}, with this incident open."
        return Verdict(
            "critical" if worst.severity == "critical" else "warning", _since(worst), detail, worst.number
        )
    if own.last_step is None:
        return Verdict("unknown", "No step has been logged")
    if unknown_reason := next(filter(None, (one.unknown_reason for one in ranks)), None):
        return Verdict("unknown", "Not known to be healthy", unknown_reason)
    if serious:
        last = max(reversed(serious), key=lambda one: SEVERITIES.index(one.severity))
        count = f"{len(serious):,} incident{'s' * (len(serious) > 1)}"
        detail = f"{title_of(last.kind)} from step {last.step:,} to {last.resolved_step:,}."
        return Verdict("recovered", f"Nothing is open now, after {count}", detail, last.number)
    headline = {"running": "Healthy", "stopped": "Stopped, and no trouble was found"}
    detail = f"No incident above info up to step {own.last_step:,}."
    if saves := [one for one in incidents if one.kind == "protection"]:
        headline["finished"] = "No trouble is left"
        detail += f" Protection acted in {len(saves):,} of the steps. {saves[-1].message}"
    return Verdict("healthy", headline.get(own.state, "No trouble was found"), detail)


def title_of(kind: Kind) -> str:
    return KINDS[kind].title if kind in KINDS else kind  # a later release may have stored it


def _bad_ending(ranks: Sequence[RankStatus]) -> Verdict | None:
    """One rank's end takes the others with it, so the first is the one that tells the cause."""
    if failures := [one for one in ranks if one.state == "failed"]:
        failed = min(failures, key=_was_cut_off)
        where = f"host {failed.host}, rank {failed.rank}"
        silent = [one for one in ranks if one.state in ("running", "lost") and one.heard <= failed.heard]
        if silent and _was_cut_off(failed):
            first = [one for one in silent if one.heard <= silent[0].heard + _AT_ONCE]
            who = "; ".join(f"rank {one.rank}, on host {one.host}" for one in first[:4])
            who = who if len(first) == 1 else f"one of {len(first)} that went silent together ({who})"
            why = f"First to go was {who}: it was killed, or is frozen. That cut off {where}."
            return Verdict("critical", f"The run lost a rank {_when(failed)}", why, failure=failed.failure)
        what = failed.failure.type if failed.failure else "an exception"
        if what.startswith("SIG") and what.isupper():
            ours = failed.failure and failed.failure.message.startswith(ENDED_BY_RUN)
            headline = (
                f"The run was {'ended by the monitor' if ours else f'killed by {what}'} {_when(failed)}"
            )
            return Verdict("critical", headline, f"That was on {where}.", failure=failed.failure)
        why = f"It was raised on {where}." + " Another rank probably went first." * _was_cut_off(failed)
        return Verdict("critical", f"The run failed with {what} {_when(failed)}", why, failure=failed.failure)
    if (lost := next((one for one in ranks if one.state == "lost"), None)) is not None:
        who = f"Rank {lost.rank}, on host {lost.host}," if lost.rank or len(ranks) > 1 else "It"
        why = f"{who} went silent without ending: it was killed, is frozen, or cannot store."
        return Verdict("critical", f"The run was lost {_when(lost)}", why)
    return None


def _was_cut_off(rank_status: RankStatus) -> bool:
    return is_cut_off(rank_status.failure)


def _since(incident: Incident) -> str:
    layer = f", in {named(incident.layer)}" if incident.layer else ""
    return f"{title_of(incident.kind)} since step {incident.step:,}{layer}"


def _when(rank_status: RankStatus) -> str:
    return (
        "before its first step" if rank_status.last_step is None else f"after step {rank_status.last_step:,}"
    )
