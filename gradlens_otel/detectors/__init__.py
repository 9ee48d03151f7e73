"""Judgement, one kind of incident a file. Floats only."""
