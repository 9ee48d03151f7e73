"""The runbook as a dashboard, so that an alert's link opens wherever the dashboards do."""

import json
import re
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, text
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.text import TextMode

from gradlens_otel.rules.links import panel_of
from grafana.frame import TAG

UID = "gradlens-runbook"
_SOURCE = Path(__file__).resolve().parent.parent / "docs/runbook.md"


def to_json(indent: int | None = None) -> str:
    board = dashboard.Dashboard("Gradlens / Runbook").uid(UID).description("What to do about each alert.")
    sections = re.findall(
        r"^## (Gradlens\w+)\n(.*?)(?=^## |\Z)", _SOURCE.read_text(encoding="utf-8"), re.M | re.S
    )
    for alert, section in sections:
        words = re.sub(r"\[([^]]+)\]\((?!https?:)[^)]*\)", r"\1", section.strip())  # the manual is not there
        panel = text.Panel().id(panel_of(alert)).title(alert).span(12).height(8)
        board.with_panel(panel.mode(TextMode.MARKDOWN).content(words))
    content = json.loads(JSONEncoder().encode(board.tags([TAG]).readonly().build()))
    return json.dumps(content, indent=indent, sort_keys=True) + "\n"
