"""From a snapshot to OpenTelemetry instruments."""
