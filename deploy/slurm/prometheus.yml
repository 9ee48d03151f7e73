# For a Prometheus that mounts the folder in which the ranks announce themselves.
global:
  scrape_interval: 15s # a stopped rank may have only 30 s to be scraped in, or a stop looks like a kill
  evaluation_interval: 15s

rule_files:
  - ../prometheus/alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: gradlens
    file_sd_configs:
      - files: [/shared/gradlens-targets/gradlens-*.json]
        refresh_interval: 15s # notices of change do not cross a network file system
