# For the runs on this machine. `gradlens-otel oncall` starts Prometheus from it, and Alertmanager too.
global:
  scrape_interval: 15s # a stopped rank may have only 30 s to be scraped in, or a stop looks like a kill
  evaluation_interval: 15s

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: gradlens
    static_configs:
      - targets: ["127.0.0.1:19640"]
    # Each process announces itself in a folder of its user's. Put what `id -u` prints in place of 1000.
    file_sd_configs:
      - files: [/tmp/gradlens-otel-targets-1000/gradlens-*.json]
        refresh_interval: 10s # the folder may not be there yet, and then cannot be watched
    # With the monitor's `token` setting:
    # authorization:
    #   credentials_file: /etc/prometheus/gradlens-token
