"""Whether a thread is still in the loop that it was seen in."""

import dis
from collections.abc import Sequence
from types import CodeType

from gradlens_otel.torch_access.stacks import stack_of

Place = tuple[CodeType, int]  # a function, and an instruction in it


def places_of(thread: int) -> list[Place]:
    return [(frame.f_code, frame.f_lasti) for frame in stack_of(thread)]


def has_left_loops(before: Sequence[Place], now: Sequence[Place]) -> bool:
    """True if `before` was in a loop, and `now` is in none of those."""
    loops = [
        (code, range(one.argval, one.offset + 1))
        for code, offset in before
        for one in dis.get_instructions(code)
        if "JUMP_BACKWARD" in one.opname and one.argval <= offset <= one.offset
    ]
    return bool(loops) and not any(
        code is there and offset in body for code, body in loops for there, offset in now
    )
