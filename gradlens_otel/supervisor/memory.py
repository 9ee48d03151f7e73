"""Whether the kernel has killed for lack of memory in this process's control group."""

import re
from contextlib import suppress
from pathlib import Path


def memory_kills(own: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """How often so far; 0 where that does not show. A container sees its own group as the root."""
    with suppress(OSError, ValueError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.oom_control" if controllers else "memory.events"
                for file in (groups / controllers / path.lstrip("/") / name, groups / controllers / name):
                    if file.exists() and (count := re.search(r"^oom_kill (\d+)", file.read_text(), re.M)):
                        return int(count[1])
    return 0
