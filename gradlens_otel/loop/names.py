"""Limits on the names that a loop gives, each of which goes into memory, scrapes or the run store."""

from gradlens_otel.bounds import NAME_CHARACTERS, abbreviated
from gradlens_otel.guard import Guard


def shortened(text: str, what: str, guard: Guard) -> str:
    """As `abbreviated`, with a warning."""
    if len(text) <= NAME_CHARACTERS:
        return text
    message = f"{what} are shortened to {NAME_CHARACTERS:,} characters, such as {text[:40]!r}..."
    guard.status.say_once(f"long {what}", message)
    return abbreviated(text, NAME_CHARACTERS)


class NameLimit:
    """The first `most` names of one kind."""

    def __init__(self, what: str, most: int, guard: Guard) -> None:
        self.kept: dict[object, str] = {}  # each to itself, so that all steps share one string
        self._what, self._most, self._guard = what, most, guard

    def admit(self, given: object) -> str | None:
        """The name to go by, or None if there are too many."""
        name = shortened(str(given), self._what, self._guard)
        if name in self.kept or len(self.kept) < self._most:
            return self.kept.setdefault(name, name)
        message = f"only the first {self._most:,} {self._what} are kept, so {name[:40]!r} is not."
        self._guard.status.say_once(f"many {self._what}", message)
        return None
