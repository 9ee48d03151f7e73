"""The latest figures, as the series of the metrics."""
