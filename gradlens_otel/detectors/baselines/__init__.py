"""What the detectors know of a run's past."""
