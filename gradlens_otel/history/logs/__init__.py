"""Readers of the logs that other programs write."""

from gradlens_otel.history.logs.columns import Figure
from gradlens_otel.history.logs.log import Log
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError

__all__ = ["LINE_LIMIT", "Figure", "Log", "LogError"]
