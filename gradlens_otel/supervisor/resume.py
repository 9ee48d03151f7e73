"""Chooses the checkpoint to start from."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradlens_otel.catalog import BLOW_UPS
from gradlens_otel.checkpoints.advice import place_of, to_resume
from gradlens_otel.diagnosis.stored import checkpoints_of, peers_of
from gradlens_otel.history.store.reader import Reader, locate, rank_files
from gradlens_otel.history.store.schema import StoreError
from gradlens_otel.records import Checkpoint
from gradlens_otel.supervisor.forked import say
from gradlens_otel.supervisor.records import Start


class Choice(NamedTuple):
    checkpoint: Checkpoint | None = None
    had_any: bool = False

    @property
    def path(self) -> str | None:
        return None if self.checkpoint is None else place_of(self.checkpoint)

    @property
    def step(self) -> int | None:
        return None if self.checkpoint is None else self.checkpoint.step

    @property
    def must_resume(self) -> bool:
        """What is saved in a way that we do not see is loaded so too."""
        return self.had_any and (self.checkpoint is None or self.checkpoint.holds != "unknown")


def choose(reader: Reader) -> Choice:
    saved = checkpoints_of(reader, peers_of(reader))
    chosen = to_resume(saved)
    if chosen is not None and reader.stepped.world_size > 1:
        chosen = _as_other_nodes(reader, saved, chosen)
    had_any = any(one.file != "incomplete" for one in saved)
    return Choice(None if chosen is None or chosen.file == "missing" else chosen, had_any)


def first_start(folder: Path, name: str, resumes: bool) -> Start | str:
    """Or why the run cannot be resumed."""
    try:
        reader = (
            Reader(locate(folder)) if any(one.stat().st_size for one in rank_files(folder).values()) else None
        )
        if reader is None or _is_done(reader):
            return Start()
        choice = choose(reader)
    except StoreError as error:
        return f"It is not known where to resume: {error}"
    if choice.checkpoint is not None and resumes:
        say(f"run {name} is unfinished, and resumes from step {choice.checkpoint.step:,} ({choice.path}).")
    elif choice.had_any and resumes:
        return (
            f"Run {name} is unfinished, and none of its checkpoints is both healthy and still there. "
            "To start from scratch, give it another name, or leave out --resume-with."
        )
    return Start(
        name, choice.path, resumes and choice.must_resume, resumes and choice.had_any, resumes_stored=resumes
    )


def _is_done(reader: Reader) -> bool:
    """A run that came to its end in a blow-up still has steps to do again."""
    still_open = (one.incident for one in reader.incidents() if one.incident.resolved_step is None)
    blown_up = any(one.kind in BLOW_UPS and one.severity == "critical" for one in still_open)
    return reader.stepped.state == "finished" and not blown_up


def _as_other_nodes(reader: Reader, saved: Sequence[Checkpoint], chosen: Checkpoint) -> Checkpoint:
    """One node may start while another still stores a last checkpoint. So the first choice counts, if it is recent."""
    fair = [chosen, *filter(None, [to_resume(saved, chosen.step - 1)])]
    with suppress(OSError), open(reader.path.with_name(".resumed-from"), "a+") as choices:
        lines = {f"{reader.stepped.started!r} {one.time!r}\n": one for one in fair}
        choices.seek(0)
        if lines.keys().isdisjoint(choices):
            choices.write(next(iter(lines)))
        choices.seek(0)
        return next((lines[line] for line in choices if line in lines), chosen)
    return chosen
