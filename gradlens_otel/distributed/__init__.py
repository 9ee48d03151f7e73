"""Ranks, and sums over shards."""
