"""Real components and small helpers that the tests share."""
