"""Lets one rank post what many see. The ranks count, in the store that they share, how many have each trouble.

Rank 0 posts all that it sees, and has a head start. Another rank posts only if it counts 1, or gets no answer from
the store. The rank that counted 1 posts the end once it is the only one left in the count.
"""

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.threads import joined, started

Post: TypeAlias = dict[str, Any]

HEAD_START_SECONDS = 2.0
PATIENCE_SECONDS = 5.0  # for the store, whose host may be frozen
HURRY = 0.15  # the share of each wait that is left once the run has ended


@dataclass
class _Trouble:
    counted: dict[str, bool] = field(default_factory=dict)  # the keys, and whether this rank speaks for each
    posted: bool = False
    began: float = field(default_factory=time.monotonic)
    end: Post | None = None


class Speaker:
    def __init__(self, context: Context, say: Callable[[Post], None]) -> None:
        self._identity, self._guard, self._connect = context.identity, context.guard, context.connect
        self._say = say
        self._name = f"gradlens/webhook/{self._identity.run!a}/{self._identity.attempt}"
        self._store: Any = None
        self._offered: deque[tuple[float, Post]] = deque()
        self._troubles: dict[tuple[str, int], _Trouble] = {}  # by kind and number
        self._woken, self._ending = threading.Event(), False
        self._stay_until = 0.0
        self._thread = started(self._guard, self._run)

    def offer(self, post: Post) -> None:
        self._offered.append((time.monotonic(), post))
        self._woken.set()

    def end(self) -> None:
        self._ending = True
        self._woken.set()

    def close(self, deadline: float) -> None:
        self.end()
        joined(self._thread, deadline)

    def _run(self) -> None:
        # The store outlives restarts, so rank 0 gives each life of the run counts of its own.
        self._add(self._name, int(self._identity.rank == 0))
        while True:
            self._woken.clear()
            ending = self._ending
            while self._seconds_to_next() <= 0:
                self._guard(self._take, self._offered.popleft()[1])
            ended = {name: trouble for name, trouble in self._troubles.items() if trouble.end is not None}
            # An end waits until every rank has counted its beginning, however short the trouble was.
            settled = time.monotonic() - 2 * self._shortened(HEAD_START_SECONDS)
            due = [name for name, trouble in ended.items() if trouble.began <= settled or not trouble.posted]
            for name in due:
                self._guard(self._end_if_last, name)
            if ending and not self._offered and len(due) == len(ended):
                break
            again = self._shortened(HEAD_START_SECONDS) / 2 if ended else threading.TIMEOUT_MAX
            self._woken.wait(min(self._seconds_to_next(), again))
        time.sleep(max(0.0, self._stay_until - time.monotonic()))
        self._store = None

    def _seconds_to_next(self) -> float:
        if not self._offered:
            return math.inf
        delay = self._shortened(HEAD_START_SECONDS) if self._identity.rank else 0
        return self._offered[0][0] + delay - time.monotonic()

    def _take(self, post: Post) -> None:
        trouble = self._troubles.setdefault((post["kind"], post["number"]), _Trouble())
        if post["status"] == "resolved":
            trouble.end = post
            for key in [key for key, speaks in trouble.counted.items() if not speaks]:
                self._add(key, -1)
                del trouble.counted[key]
            return
        if self._identity.rank == 0:
            self._say(post)
            self._count(trouble, post)
            trouble.posted = True
            # The store may end with this process, and the others are still to ask it.
            self._stay_until = time.monotonic() + 3 * HURRY * HEAD_START_SECONDS
        elif self._count(trouble, post):
            self._say(post)
            trouble.posted = True

    def _count(self, trouble: _Trouble, post: Post) -> bool:
        """Whether this rank speaks. One rank's exception cuts off the others, and must not hide behind theirs."""
        failure = post["verdict"]["failure"] if post["kind"] == "run_ended" else None
        if (life := self._add(self._name, 0)) is None:
            return True
        key = f"{self._name}/{life}/{post['kind']}/{post['severity']}/{failure and failure['type']!a}"
        if key not in trouble.counted and (count := self._add(key, 1)) is not None:
            trouble.counted[key] = count == 1
        return trouble.counted.get(key, True)

    def _end_if_last(self, name: tuple[str, int]) -> None:
        trouble = self._troubles[name]
        for key in list(trouble.counted):
            if self._let_go(key):
                del trouble.counted[key]
        if not trouble.counted:
            del self._troubles[name]
            if trouble.posted and trouble.end is not None:
                self._say(trouble.end)

    def _let_go(self, key: str) -> bool:
        return self._ask(lambda store: store.compare_set(key, "1", "0")) in (b"0", None)

    def _add(self, key: str, amount: int) -> Any:
        return self._ask(lambda store: store.add(key, amount))

    def _ask(self, call: Callable[[Any], object]) -> Any:
        """None if there is no store, or no answer. Only a thread of its own bounds the wait for one."""
        answers: queue.SimpleQueue[object] = queue.SimpleQueue()

        def ask(store: Any) -> None:
            answer = None
            with contextlib.suppress(Exception):
                store = self._connect() if store is None else store
                answer = None if store is None else call(store)
                self._store = store
            answers.put(answer)

        try:
            started(self._guard, ask, self._store)
        except RuntimeError:  # Python 3.12 starts none at exit
            return None
        began, answer = time.monotonic(), None
        while time.monotonic() - began < self._shortened(PATIENCE_SECONDS):
            with contextlib.suppress(queue.Empty):
                answer = answers.get(timeout=0.1)
                break
        if answer is None:
            self._store = None
        return answer

    def _shortened(self, seconds: float) -> float:
        return seconds * HURRY if self._ending else seconds
