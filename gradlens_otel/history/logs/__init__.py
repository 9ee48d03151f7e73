"""Readers of the logs that other programs write."""

from gradlens_otel.history.logs.folder import logs_under
from gradlens_otel.history.logs.log import Log
from gradlens_otel.history.logs.names import Figure
from gradlens_otel.history.logs.run import MEASURED, LoggedRun
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError
from gradlens_otel.history.logs.steps import Restarts

__all__ = ["LINE_LIMIT", "MEASURED", "Figure", "Log", "LogError", "LoggedRun", "Restarts", "logs_under"]
