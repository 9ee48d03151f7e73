# Copy or mount ../../dashboards at the path below.
apiVersion: 1
providers:
  - name: gradlens
    folder: Gradlens
    type: file
    options:
      path: /etc/grafana/gradlens
