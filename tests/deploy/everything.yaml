# Values that switch on every part of the chart.
podMonitor: {interval: 1s, namespaces: [training]}
rules:
  grafanaUrl: https://grafana.example/
  runbookUrl: https://wiki.example/runbook
  for: {GradlensRunDied: 15m}
  disabled: [GradlensLossPlateau]
token: {secretName: gradlens-token}
alertmanagerConfig:
  enabled: true
  slack: {secretName: slack}
  webhook: {secretName: webhook}
  pagerduty: {secretName: pagerduty}
networkPolicy: {enabled: true}
job:
  enabled: true
  image: my-training-image
  command: [-m, gradlens_otel, demo, --fault, none, --steps, "1000000"]
  processesPerNode: 2
  env: [{name: GRADLENS_HANDLE_SIGTERM, value: "true"}]
  resumeWith: --resume {checkpoint}
  shmSize: 8Gi
  podLabels: {team: speech}
  podAnnotations: {sidecar.istio.io/inject: "false"}
  imagePullPolicy: Always
  schedulerName: volcano
  envFrom: [{secretRef: {name: keys}}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
commonLabels: {owner: platform}
