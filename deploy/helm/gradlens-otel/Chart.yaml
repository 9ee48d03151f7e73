apiVersion: v2
name: gradlens-otel
description: Scraping, alerts and dashboards for PyTorch jobs that use gradlens-otel, and optionally such a job.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
