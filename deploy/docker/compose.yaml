# docker compose -f deploy/docker/compose.yaml up
# Grafana: http://localhost:3000   Alertmanager: http://localhost:9093   Prometheus: http://localhost:9090
name: gradlens-otel

services:
  demo:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    command: [gradlens-otel, demo, --steps, "20000"] # some minutes of health, and then a fault
    init: true
    stop_grace_period: 30s
    ports: ["127.0.0.1:19640:19640"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      # There is no account and no password: whoever reaches the port may look, and nobody may edit.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/gradlens/gradlens-fleet.json
    volumes:
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/dashboards:/etc/grafana/gradlens:ro
    ports: ["127.0.0.1:3000:3000"]
