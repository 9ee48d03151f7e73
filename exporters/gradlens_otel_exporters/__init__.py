"""All that leaves the process. Internal to gradlens-otel."""
