"""What follows the end of one start: it is stored, the job is restarted or given up, and people are told."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradlens_otel.diagnosis.restarts import restart_message
from gradlens_otel.history.store.reader import Reader, locate
from gradlens_otel.notes import USES_TORCH, Plan
from gradlens_otel.records import Incident
from gradlens_otel.supervisor.endings import Ending, endings_of
from gradlens_otel.supervisor.forked import say
from gradlens_otel.supervisor.options import TROUBLES, Options
from gradlens_otel.supervisor.records import Decision, Exit, Start
from gradlens_otel.supervisor.resume import Choice, choose
from gradlens_otel.supervisor.storing import store_ending, store_fields
from gradlens_otel.supervisor.telling import tell_end, tell_restart, verdict_after


def conclude(options: Options, start: Start, plan: Plan, ended: Exit) -> Iterator[Decision]:
    options = replace(options, settings=replace(options.settings, **start.settings))
    endings = endings_of(ended, options, start.name)
    if not (ended.monitors or options.restarts or _was_a_training(options, ended)):
        yield Decision()
        return
    # After a crash that may be restarted, the parent has ended what was left.
    still_alive = () if ended.crashed and "crash" in options.restart_on else ended.alive
    for one in endings:
        if one.settings.store and one.note.pid not in still_alive:
            _storing(store_ending, one, ended)
    first = endings[0]
    ranks = [one for one in endings if one.identity.run == first.identity.run]
    if (trouble := _trouble(options, ended, ranks)) is None:
        yield Decision()
        return tell_end(endings, None)

    cause, step, what = trouble
    choice = _storing(_choose, first, start, plan) or Choice()
    counted = any(one.note.counters(ended.folder).checkpoints for one in ranks)
    choice = choice._replace(had_any=choice.had_any or start.had_checkpoints or counted)
    failure = (first.failure.type if cause == "crash" and first.failure else cause, step)
    if why_not := _why_not(options, start, cause, failure, choice):
        for one in ranks:
            _storing(store_fields, one, not_restarted=why_not)
        say(f"run {first.identity.run} has ended. {what} {why_not}")
        yield Decision(gave_up=True)
        return tell_end(endings, why_not)

    at = choice.step
    lost = max(0, max(one.step for one in ranks) - (at or 0))
    verdict = verdict_after(ranks)[0]
    for one in ranks:
        fields = {"restart_step": at, "restart_checkpoint": choice.path, "lost_steps": lost}
        _storing(store_fields, one, restart_cause=cause, **fields)
    count = start.restarts + 1
    message = f"{what} Restart {count} of {options.restarts}: {restart_message(at, choice.path, lost)}"
    if choice.path and not options.resume_with:
        message += (
            " That is if the script loads this checkpoint: without --resume-with, it chooses for itself."
        )
    say(f"run {first.identity.run}: {message}")
    name = next((note.identity["run"] for note in ended.notes if note.kind == "monitor"), first.identity.run)
    again = Start(start.name or name, choice.path, choice.must_resume, choice.had_any, start.resumes_stored)
    settings = first.note.settings or start.settings
    yield Decision(replace(again, restarts=count, failures=(*start.failures, failure), settings=settings))
    restart = Incident("restart", "info", step, step, message, resolved_step=step)
    restart = replace(restart, checkpoint_step=at, checkpoint_path=choice.path)
    tell_restart(first, restart, cause, lost, verdict)


def _was_a_training(options: Options, ended: Exit) -> bool:
    """Without a monitor. A program that never meant to train gets no run."""
    signs = [bool(options.settings.run), ended.status < 0, Path(ended.folder, USES_TORCH).exists()]
    return sum(signs) > 1 or any(note.kind == "starting" for note in ended.notes)


def _trouble(options: Options, ended: Exit, ranks: Sequence[Ending]) -> tuple[str, int, str] | None:
    """That which calls for a restart: its name, its step, and a sentence."""
    # A job may also come to its end by itself after a blow-up, or crash because of one.
    blown_up = (one.note.trouble for one in ranks if one.note.trouble and one.note.trouble[0] == "blowup")
    if ended.stopped:
        return None
    if trouble := ended.trouble or next(blown_up, None):
        return trouble[0], trouble[1], trouble[2]
    if not ended.status or "crash" not in options.restart_on:
        return None
    first = ranks[0]
    when = f"after step {first.step:,}" if first.step else "before its first step"
    return "crash", first.step, f"It failed {when}, with {str(first.failure or 'an error').rstrip('.')}."


def _choose(first: Ending, start: Start, plan: Plan) -> Choice:
    """An older run of the same name is not this one's past, unless it was resumed."""
    if first.file is None:
        return Choice()
    reader = Reader(locate(first.file.parent))
    return choose(reader) if start.resumes_stored or reader.stepped.started >= plan.began else Choice()


def _why_not(
    options: Options, start: Start, cause: str, failure: tuple[str, int], choice: Choice
) -> str | None:
    if cause == "scratch":
        how = "Check that it uses --resume-with's words" if options.resume_with else "Give --resume-with"
        return f"It did not resume, and would have overwritten its checkpoints. {how}."
    if failure in start.failures:
        where = f"at step {failure[1]:,}" if failure[1] else "before its first step"
        return f"It was not restarted, since this is its second {TROUBLES[cause]} {where}."
    if start.restarts >= options.restarts:
        return f"It was not restarted, since --restarts {options.restarts} is used up."
    if choice.had_any and choice.checkpoint is None and (options.resume_with or cause == "blowup"):
        return "It was not restarted, since none of its checkpoints is both healthy and still there."
    return None


def _storing(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Trouble with the store must not keep the news from the webhook."""
    try:
        return function(*args, **kwargs)
    except (OSError, ValueError, TypeError, sqlite3.Error) as error:
        say(f"the run's store cannot be used: {error}")
        return None
