"""Which checkpoint is good: whether it was healthy, whether its file is still there, and what to tell the user."""
