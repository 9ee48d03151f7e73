"""What a site may want to change in the rules."""

import re
from dataclasses import dataclass, fields

from gradlens_otel.config import Settings

_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d+){unit})?" for unit in _UNITS), re.ASCII)
_MATCHER = r'\s*[a-zA-Z_]\w*\s*(?:=|!=|=~|!~)\s*"(?:[^"\\\n]|\\.)*"\s*'
_MATCHERS = re.compile(rf"{_MATCHER}(?:,{_MATCHER})*", re.ASCII)


def seconds(duration: str) -> int | None:
    """The length of a Prometheus duration such as `1h30m`, or None if it is not one."""
    if not duration or not (match := _DURATION.fullmatch(duration)):
        return None
    return sum(int(count or 0) * size for count, size in zip(match.groups(), _UNITS.values(), strict=True))


@dataclass(frozen=True)
class RuleOptions:
    """docs/commands.md says what each means."""

    selector: str = ""
    targets: tuple[str, ...] = ('job=~".*gradlens.*"', f'instance=~".+:{Settings.port}"')
    runbook_url: str = ""
    grafana_url: str = "http://localhost:3000"
    incident_hold: str = "3m"
    frozen_after: str = "5m"
    died_after: str = "5m"
    died_window: str = "6h"
    crash_loop_window: str = "1h"
    missing_after: str = "3m"
    straggler_after: str = "10m"
    straggler_window: str = "5m"
    checkpoint_after: str = "30m"
    mfu_after: str = "15m"
    mfu_window: str = "6h"
    failing_after: str = "5m"
    unreachable_after: str = "15m"
    unreachable_window: str = "1h"

    def __post_init__(self) -> None:
        if not self.targets:
            raise ValueError("targets needs at least one set of label matchers.")
        for matchers in (*self.targets, *filter(None, [self.selector])):
            if not _MATCHERS.fullmatch(matchers):
                raise ValueError(f'{matchers!r} is not label matchers, such as job="training",team=~"a|b".')
        lengths = {}
        for name in (one.name for one in fields(self) if one.name.endswith(("_hold", "_after", "_window"))):
            length = seconds(text := getattr(self, name))
            if length is None or not (length or name.endswith("_after")):
                raise ValueError(f"{name} must be a duration such as 90s, 5m or 1h30m, not {text!r}.")
            lengths[name] = length
        if lengths["died_window"] <= lengths["died_after"]:
            raise ValueError("died_window must be longer than died_after, or a dead run raises no alert.")
