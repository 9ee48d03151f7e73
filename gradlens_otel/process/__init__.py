"""The process that a run lives in: who it is, and how it ends."""
