"""Takes the signals that are meant for the job, and tells which of them it has not had."""

import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OWN = "KILL STOP CHLD SEGV BUS FPE ILL TRAP SYS PIPE XFSZ TTIN TTOU"  # these are about the parent itself
_SPREAD = 0.05  # seconds in which a scheduler signals one process after another
_REMEMBERED = 1.0  # seconds, for a signal that only the witness has had


class Signals:
    def __init__(self) -> None:
        own = {getattr(signal, f"SIG{name}") for name in _OWN.split()}
        self.taken = signal.valid_signals() - own
        self.ignored = [
            one for one in self.taken if signal.getsignal(one) == signal.SIG_IGN
        ]  # as under nohup
        self.stops = tuple(one for one in STOPS if one not in self.ignored)
        self.received: dict[int, float] = {}  # when each last came
        self._pipe, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*self.taken, signal.SIGCHLD):
            signal.signal(number, _note)
        self._witness: subprocess.Popen[bytes] | None = None
        self._witnessed: list[tuple[int, float]] = []

    def ignore_again(self) -> None:
        """In the job, before its program starts."""
        for number in self.ignored:
            signal.signal(number, signal.SIG_IGN)

    def start_witness(self, folder: str) -> None:
        """Its command line has nothing of ours, so that a `pkill -f` that finds only the parent reaches the job."""
        here = Path(__file__).parent
        told = {"PYTHON": sys.executable, "FOLDER": folder, "HOME": str(here.parents[1])}
        before = signal.pthread_sigmask(signal.SIG_BLOCK, self.taken)
        try:
            self._witness = subprocess.Popen(
                [os.path.realpath(sys.executable), "-I", "-S", "witness.py"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=here,
                env=os.environ | {f"_WITNESS_{name}": value for name, value in told.items()},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def tell_witness(self, line: object) -> None:
        """The job's pid, or `end`."""
        if self._witness is not None and self._witness.stdin is not None:
            with suppress(OSError):
                self._witness.stdin.write(f"{line}\n".encode())

    def wait(self, seconds: float | None, also: int | None = None) -> list[int]:
        """Until a signal comes, a child ends or `also` can be read. Gives the signals that the job has not had."""
        witness = self._witness.stdout.fileno() if self._witness and self._witness.stdout else None
        readable = _readable([self._pipe, witness, also], seconds)
        if witness in readable:
            self._hear_witness()
        came = os.read(self._pipe, 256) if self._pipe in readable else b""
        if not (numbers := [number for number in came if number in self.taken]):
            return []
        self.received |= dict.fromkeys(numbers, now := time.monotonic())
        time.sleep(_SPREAD)
        self.tell_witness("ping")
        while self._witness and _readable([witness], _REMEMBERED):
            if self._hear_witness():
                break
        witnessed = [number for number, when in self._witnessed if when > now - _REMEMBERED]
        self._witnessed = []
        for number in witnessed:
            if number in numbers:
                numbers.remove(number)
            else:  # ours may still be in the pipe
                self._witnessed.append((number, now))
        return numbers

    def stop_like_the_job(self) -> None:
        """As after Ctrl-Z, so that the shell gets the terminal back."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, _note)

    def leave_to_parent(self) -> None:
        """In a fork, which must finish its work and must not keep the witness waiting."""
        signal.set_wakeup_fd(-1)
        if self._witness is not None and self._witness.stdin is not None:
            self._witness.stdin.close()

    def close(self) -> None:
        self.tell_witness("end")
        if self._witness is not None:
            with suppress(subprocess.TimeoutExpired):
                self._witness.wait(_REMEMBERED)

    def _hear_witness(self) -> bool:
        """True once it has answered a ping, or is gone."""
        heard = self._witness.stdout.read(256) if self._witness and self._witness.stdout else b""
        self._witnessed = [*self._witnessed[-100:], *((one, time.monotonic()) for one in heard if one)]
        if not heard:
            self._witness = None
        return not heard or 0 in heard


def _readable(descriptors: list[int | None], seconds: float | None) -> list[int]:
    with selectors.DefaultSelector() as selector:
        for descriptor in descriptors:
            if descriptor is not None:
                selector.register(descriptor, selectors.EVENT_READ)
        return [key.fd for key, _ in selector.select(seconds)]


def _note(*_: object) -> None:
    """Python has already written the signal's number to the pipe."""
