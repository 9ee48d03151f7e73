"""A tiny process beside the job, which imports nothing of ours. It has two tasks.

It writes the number of each signal that it gets. One that it gets too was sent to the whole process group, as
Ctrl-C is, so the job has it already. And it outlives a parent that is killed, to end the job.
"""

import os
import signal
import sys


def main() -> None:
    os.set_blocking(1, False)
    signal.set_wakeup_fd(1, warn_on_full_buffer=False)
    for number in signal.pthread_sigmask(
        signal.SIG_BLOCK, ()
    ):  # the parent has blocked those that it passes on
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    job = "0"
    for line in sys.stdin:
        if line == "ping\n":
            os.write(1, b"\0")
        elif line == "end\n":
            return
        else:
            job = line.strip()
    python, folder, home = (os.environ.pop(f"_WITNESS_{name}") for name in ("PYTHON", "FOLDER", "HOME"))
    os.chdir(home)
    os.execv(python, [python, "-m", "gradlens_otel.supervisor.tree", folder, job])


if __name__ == "__main__":
    main()
