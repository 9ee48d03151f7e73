# Grafana takes PROMETHEUS_URL from its environment. Leave this file out if it has a Prometheus already.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    isDefault: true
    jsonData:
      timeInterval: 15s
