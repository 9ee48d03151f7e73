"""Measurements that are too slow or too noisy to be tests. Run each with `python -m`."""
