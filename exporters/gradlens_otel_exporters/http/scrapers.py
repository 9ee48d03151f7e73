"""Who scrapes the endpoint, and how often. A run that exits before its last scrape looks killed."""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise

from gradlens_otel.guard import Health

MAX_CLIENTS = 32
MAX_AUTOMATIC_LINGER_SECONDS = 75.0
ASSUMED_INTERVAL_SECONDS = 60.0  # Prometheus's default, until a second scrape tells the real one
FIRST_SCRAPE_SECONDS = 22.0  # to be discovered and then scraped, with the shipped configuration
LAUNCHER_SECONDS = 30  # from SIGTERM to SIGKILL, by the defaults of torchrun, Slurm and Kubernetes


def seconds_to_stop() -> float:
    """How long the launcher lets a stopped rank live."""
    if "SLURM_JOB_ID" in os.environ:  # scancel and a pre-emption, whatever torchrun is given
        return LAUNCHER_SECONDS
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with contextlib.suppress(KeyError, ValueError):
            return float(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
        return LAUNCHER_SECONDS
    return LAUNCHER_SECONDS if "KUBERNETES_SERVICE_HOST" in os.environ else math.inf


@dataclass
class _Client:
    declared: bool  # it says that it is a scraper
    times: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    seen: float = -math.inf  # when the newest state that it was given was true

    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times)]

    def expected_by(self) -> float:
        """The time after which it is no longer worth waiting for."""
        gaps = self.gaps()
        if self.declared:
            return self.times[-1] + 2 * max(gaps, default=ASSUMED_INTERVAL_SECONDS) + 1
        if len(gaps) >= 2 and max(gaps) < 2 * min(gaps) + 0.1:  # a steady poll, not a person with curl
            return self.times[-1] + 1.5 * max(gaps) + 0.2
        return -math.inf


class Scrapers:
    """The recent clients of /metrics."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._clients: dict[Hashable, _Client] = {}
        self._changed = threading.Condition()
        self._seconds_to_stop = seconds_to_stop()

    def asked(self, who: Hashable, *, declared: bool) -> None:
        with self._changed:
            client = self._clients.pop(who, None) or _Client(declared)
            client.times.append(time.monotonic())
            self._clients[who] = client
            if len(self._clients) > MAX_CLIENTS:
                del self._clients[next(iter(self._clients))]
            gaps = client.gaps()
        if declared and gaps and min(gaps) > (most := self._seconds_to_stop) + 1:
            # The rules look for this reason.
            self._health.guard("last_scrape").status.unavailable(
                "rare_scrapes",
                f"this run is scraped every {min(gaps):.0f} seconds, and its launcher may kill it {most:.0f} "
                "seconds after a stop. Prometheus then cannot tell a stop from a kill, and only warns of either. "
                "Scrape it every 15 seconds.",
            )

    def served(self, who: Hashable, state_at: float) -> None:
        with self._changed:
            if who in self._clients:
                self._clients[who].seen = state_at
            self._changed.notify_all()

    def longest_gap(self) -> float:
        """Whole seconds within which every regular scraper comes again. 0 if there is none."""
        with self._changed:
            due = [one for one in self._clients.values() if one.expected_by() > time.monotonic()]
            longest = max((one.expected_by() - one.times[-1] for one in due), default=0)
        return min(math.ceil(longest), MAX_AUTOMATIC_LINGER_SECONDS)

    def wait_for_first_scrape(self, linger: float | None, ended: float) -> None:
        """For a process whose whole life may fall between two scrapes, and whose news must get out."""
        left = ended + (FIRST_SCRAPE_SECONDS if linger is None else linger) - time.monotonic()
        with self._changed:
            self._changed.wait_for(
                lambda: any(one.seen > -math.inf for one in self._clients.values()),
                min(left, threading.TIMEOUT_MAX),
            )

    def wait_for_last_scrape(self, linger: float | None, ended: float) -> None:
        """Wait until each regular scraper has seen the state after `ended`; both of a redundant pair must."""
        deadline = ended + (MAX_AUTOMATIC_LINGER_SECONDS if linger is None else linger)
        with self._changed:
            clients = self._clients.values()
            regular = [(client, client.expected_by()) for client in clients if client.expected_by() > ended]
            for client, expected in regular:
                until = min(deadline, expected) if linger is None else deadline
                while client.seen < ended and (left := until - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
            recent = any(ended - client.times[-1] < 2 * ASSUMED_INTERVAL_SECONDS for client in clients)
            if linger and recent and not regular:  # the user asked for a wait, so any scrape counts
                self._changed.wait_for(
                    lambda: any(client.seen >= ended for client in clients),
                    min(linger, threading.TIMEOUT_MAX),
                )
