"""Prometheus alerting rules, generated from the catalogue."""
