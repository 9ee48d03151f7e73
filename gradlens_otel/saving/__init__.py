"""Sees the checkpoints that a program saves, renames and loads, with no line of it changed."""
