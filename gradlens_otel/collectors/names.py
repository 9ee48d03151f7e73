"""Limits on the names that a loop gives, each of which goes into memory, scrapes or the run store."""

import hashlib

from gradlens_otel.guard import Guard

LONGEST_NAME = 200  # characters
LONGEST_PATH = 1024


def shortened(text: str, what: str, guard: Guard, longest: int = LONGEST_NAME) -> str:
    """A long text gives way to its start and a digest, so that different ones stay different."""
    if len(text) <= longest:
        return text
    guard.say_once(
        f"long {what}", f"{what} are shortened to {longest:,} characters, such as {text[:40]!r}..."
    )
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{text[: longest - len(digest) - 1]}~{digest}"


class Names:
    """The first `most` names of one kind."""

    def __init__(self, what: str, most: int, guard: Guard) -> None:
        self.kept: dict[object, str] = {}  # each to itself, so that all steps share one string
        self._what, self._most, self._guard = what, most, guard

    def admit(self, given: object) -> str | None:
        """The name to go by, or None if there are too many."""
        name = shortened(str(given).encode(errors="replace").decode(), self._what, self._guard)
        if name in self.kept or len(self.kept) < self._most:
            return self.kept.setdefault(name, name)
        message = f"only the first {self._most:,} {self._what} are kept, so {name[:40]!r} is not."
        self._guard.say_once(f"many {self._what}", message)
        return None
