"""What an exception says about how a run ended. Its text travels far, so it loses its secrets here."""

import re

from gradlens_otel.catalog import State
from gradlens_otel.records import Failure
from gradlens_otel.redaction import without_secrets

_LONGEST_MESSAGE = 300
# How torch says that another rank has stopped answering.
_CUT_OFF = re.compile(
    r"(gloo|NCCL|^Dist\w+Error).*(by peer|remote|timed? ?out|broken pipe|abort)", re.I | re.S
)
ENDED_BY_RUN = "gradlens-otel run ended it"  # how such a failure's message begins
UNSEEN_EXIT = "The program left by a SystemExit whose status cannot be seen, and may have failed."


class Answered(Exception):
    """Stands for an exception that the program caught, and answered by exiting."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def state_after(error: BaseException | None) -> State:
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return "finished"
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return "finished"
    cause = error.__context__ if isinstance(error, SystemExit) else error
    return "stopped" if isinstance(cause, KeyboardInterrupt) else "failed"


def is_cut_off(failure: Failure | None) -> bool:
    """Times cannot tell: a launcher also kills the others when one raises, and they last wrote before that."""
    return bool(_CUT_OFF.search(str(failure)))


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # which was caught, and answered with sys.exit(1)
    if isinstance(error, Answered):
        return error.failure
    try:
        # Cut far beyond what is kept, so that no secret in that loses the marks that it is known by.
        text = without_secrets(" ".join(str(error)[: 20 * _LONGEST_MESSAGE].split()))
    except Exception:
        text = ""
    short = text if len(text) <= _LONGEST_MESSAGE else f"{text[: _LONGEST_MESSAGE - 3]}..."
    return Failure(type(error).__name__[:100], short)
