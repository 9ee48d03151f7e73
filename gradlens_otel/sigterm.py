"""Hears of SIGTERM while the main thread cannot: Python runs no handler as long as that waits in native code."""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class Listener:
    """Python's own C handler writes each signal's number to a socket at once. A thread of ours reads it."""

    def __init__(self, on_sigterm: Callable[[], None]) -> None:
        """Call on the main thread. There is one such socket, so an event loop that has it keeps it."""
        self._ours, self._pythons = socket.socketpair()
        self._pythons.setblocking(False)
        self._thread = threading.Thread(
            target=self._listen, args=(on_sigterm,), name="gradlens-sigterm", daemon=True
        )
        if (before := signal.set_wakeup_fd(self._pythons.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(before)
        self._thread.start()

    def close(self) -> None:
        """Call on the main thread; also in a forked child, whose signals would pass for its parent's."""
        if (now := signal.set_wakeup_fd(-1)) != self._pythons.fileno():
            signal.set_wakeup_fd(now)
        if self._thread.is_alive():
            self._pythons.shutdown(socket.SHUT_WR)
            self._thread.join(0.2)
        self._pythons.close()
        self._ours.close()

    def _listen(self, on_sigterm: Callable[[], None]) -> None:
        with suppress(OSError):
            while numbers := self._ours.recv(256):
                if signal.SIGTERM in numbers:
                    on_sigterm()


def die_of_sigterm() -> None:
    """End the process as it would have without our handler, from any thread."""
    ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, ctypes.c_void_p(signal.SIG_DFL))
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process is immune to the default action
