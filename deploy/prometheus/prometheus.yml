# For a run on this machine: prometheus --config.file=deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s # a stopped rank may have only 30 s to be scraped in, and one that is not pages as dead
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
      # One target for each process: the port is 19640 plus the local rank.
      - targets: ["127.0.0.1:19640"]
    # With the monitor's `token` setting:
    # authorization:
    #   credentials_file: /etc/prometheus/gradlens-token
