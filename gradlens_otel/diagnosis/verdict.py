"""A run's verdict. It is worked out here alone, and every surface shows the result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gradlens_otel.catalog import KINDS, SEVERITIES, Kind
from gradlens_otel.records import Failure, Incident, Verdict, named


class Course(NamedTuple):
    """How far one rank has come."""

    state: str
    last_step: int | None
    rank: int = 0
    host: str = ""
    failure: Failure | None = None
    doubt: str | None = None  # why the absence of incidents proves nothing


def verdict_of(own: Course, incidents: Sequence[Incident], ranks: Sequence[Course] = ()) -> Verdict:
    """`ranks` are all that are known, `own` among them, with the one that ended first at the front."""
    ranks = ranks or [own]
    serious = [one for one in incidents if one.severity != "info"]
    unresolved = [one for one in serious if one.resolved_step is None]
    worst = max(unresolved, key=lambda one: SEVERITIES.index(one.severity), default=None)
    if (ending := _bad_ending(ranks)) is not None:
        if worst is None:
            return ending
        detail = f"{_since(worst)}, which was still open then. {ending.detail}".strip()
        return replace(ending, detail=detail, incident=worst.number)
    if worst is not None:
        detail = "" if own.state == "running" else f"The run ended {_when(own)}, and it was still open."
        return Verdict(
            "critical" if worst.severity == "critical" else "warning", _since(worst), detail, worst.number
        )
    if own.last_step is None:
        return Verdict("unknown", "No step has been logged")
    if doubt := next(filter(None, (one.doubt for one in ranks)), None):
        return Verdict("unknown", "Not known to be healthy", doubt)
    if serious:
        last = max(reversed(serious), key=lambda one: SEVERITIES.index(one.severity))
        count = f"{len(serious):,} incident{'s' * (len(serious) > 1)}"
        detail = f"{title_of(last.kind)} from step {last.step:,} to {last.resolved_step:,}."
        return Verdict("recovered", f"Nothing is open now, after {count}", detail, last.number)
    headline = {"running": "Healthy", "stopped": "Stopped, and no trouble was found"}
    detail = f"No incident above info up to step {own.last_step:,}."
    return Verdict("healthy", headline.get(own.state, "No trouble was found"), detail)


def title_of(kind: Kind) -> str:
    return KINDS[kind].title if kind in KINDS else kind  # a later release may have stored it


def _bad_ending(ranks: Sequence[Course]) -> Verdict | None:
    """One rank's end takes the others with it, so the first is the one that tells the cause."""
    if (failed := next((one for one in ranks if one.state == "failed"), None)) is not None:
        where = f"It was raised on host {failed.host}, rank {failed.rank}."
        what = failed.failure.type if failed.failure else "an exception"
        return Verdict(
            "critical", f"The run failed with {what} {_when(failed)}", where, failure=failed.failure
        )
    if (lost := next((one for one in ranks if one.state == "lost"), None)) is not None:
        who = f"Rank {lost.rank}, on host {lost.host}," if lost.rank or len(ranks) > 1 else "It"
        why = f"{who} went silent without ending: it was killed, is frozen, or cannot store."
        return Verdict("critical", f"The run was lost {_when(lost)}", why)
    return None


def _since(incident: Incident) -> str:
    layer = f", in {named(incident.layer)}" if incident.layer else ""
    return f"{title_of(incident.kind)} since step {incident.step:,}{layer}"


def _when(course: Course) -> str:
    return "before its first step" if course.last_step is None else f"after step {course.last_step:,}"
