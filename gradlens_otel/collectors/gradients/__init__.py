"""The read of every gradient, on every step."""
