"""`gradlens-otel run`: the parent of a job. It stays small, and forks for all that needs the store or the network."""
