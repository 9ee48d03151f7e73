"""How well the detectors tell ruined runs from healthy ones: `python -m benchmarks.detection`."""
