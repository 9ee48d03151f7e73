"""What a model costs: parameters, FLOPs, memory and latency, with tips. It needs no monitor."""

from gradlens_otel.profiler._display import Table
from gradlens_otel.profiler._measure import profile
from gradlens_otel.profiler._records import Layer, ProfileError, Timing, Tip
from gradlens_otel.profiler._result import Profile

__all__ = ["Layer", "Profile", "ProfileError", "Table", "Timing", "Tip", "profile"]
