"""A training process's side of `gradlens-otel run`: what it tells its parent, and leaves to it."""
