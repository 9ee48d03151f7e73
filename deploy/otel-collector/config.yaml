# Takes OTLP from training jobs, and offers it to Prometheus on port 8889:
#   otelcol-contrib --config deploy/otel-collector/config.yaml
# To take it from other machines, set LISTEN_HOST=0.0.0.0. Scrape it with `honor_labels: true`.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4317
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 512

exporters:
  prometheus:
    endpoint: ${env:LISTEN_HOST:-127.0.0.1}:8889
    # A series that is no longer pushed is forgotten after this, which is how a killed run is noticed.
    # Keep it above the push and scrape intervals.
    metric_expiration: 90s

service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
