# For a parent chart's `condition`. False installs nothing.
enabled: true
# The first replaces `gradlens` in the objects' names, and the second the whole name.
nameOverride: ""
fullnameOverride: ""
# On every object, and on the job's pods.
commonLabels: {}

operator:
  # Whether the cluster has the Prometheus operator. Without it, the job's pods get scrape annotations and the
  # rules go into a ConfigMap.
  enabled: true
  # The labels by which Prometheus selects PodMonitors and rules. If empty, they are read from the cluster's
  # Prometheus objects, which needs the right to list them; failing any, `release: kube-prometheus-stack`.
  labels: {}

podMonitor:
  enabled: true
  # The most processes in one pod. The ports gradlens-0, gradlens-1 and so on are scraped where a pod has them.
  localRanks: 8
  # A stopped rank may have only 30 seconds to be scraped in, or a stop looks like a kill.
  interval: 15s
  # Where to look for pods, besides where the chart's own job is. Empty is everywhere.
  namespaces: []
  # Labels of the pods, such as [team], that their series and alerts get too.
  podTargetLabels: []
  # These go to the operator as they are.
  relabelings: []
  metricRelabelings: []
  scheme: ""
  tlsConfig: {}
  sampleLimit: 0

# The same for Services with the label gradlens-otel/scrape, where PodMonitors are not allowed.
serviceMonitor:
  enabled: false
  localRanks: 8
  interval: 15s
  namespaces: []
  podTargetLabels: []
  targetLabels: []
  relabelings: []
  metricRelabelings: []
  scheme: ""
  tlsConfig: {}
  sampleLimit: 0

rules:
  enabled: true
  # The addresses in each alert's links, as your team opens them.
  grafanaUrl: http://localhost:3000
  # Empty is the Runbook dashboard in that Grafana.
  runbookUrl: ""
  # On every alert.
  additionalRuleLabels: {}
  # Waits by alert, such as `GradlensRunDied: 15m`.
  for: {}
  # Names of alerts to leave out.
  disabled: []

dashboards:
  enabled: true
  # Where Grafana's sidecar looks. Empty is the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# A Secret in this namespace with the bearer token. The PodMonitor sends it, and the job asks for it.
token:
  secretName: ""
  key: token

# Routes the alerts of runs in this namespace. Give a Secret for each receiver that you want.
alertmanagerConfig:
  enabled: false
  slack: {secretName: "", key: url}
  webhook: {secretName: "", key: url}
  # Gets only critical alerts.
  pagerduty: {secretName: "", key: routingKey}

# Lets into the job's pods only each other and, on the monitor's ports, these peers.
networkPolicy:
  enabled: false
  from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

# A training job: torchrun under `gradlens-otel run`, on each of `nodes` pods.
# A change to its pods replaces the job.
job:
  enabled: false
  # It must hold your code, torch and gradlens-otel.
  image: ""
  imagePullSecrets: []
  # What torchrun starts, such as [/app/train.py, --epochs, "3"].
  command: []
  # Words that new pods add to the command to go on from the last healthy checkpoint, such as
  # "--resume_from_checkpoint {checkpoint}". Save the checkpoints under /runs, or on another volume that lasts.
  resumeWith: ""
  # The run's name. Empty is the release's.
  run: ""
  nodes: 1
  processesPerNode: 1
  # How often the job starts again after a fault, which fails the pod of every node.
  restarts: 6
  # Kubernetes' own limit, which counts failed pods. If it is not set, it is `restarts` times `nodes`.
  backoffLimit: null
  # Time to save, and then for a scrape that shows the run as stopped. torchrun passes on all but 5 seconds of it
  # if it has --shutdown-timeout, as 2.13 does. An older one kills its ranks after 30 seconds.
  terminationGracePeriodSeconds: 60
  runAsUser: 65532
  readOnlyRootFilesystem: true
  # The most that /dev/shm may hold, such as 8Gi. Empty is as much as the pod's memory.
  shmSize: ""
  podLabels: {}
  podAnnotations: {}
  serviceAccountName: ""
  automountServiceAccountToken: false
  imagePullPolicy: ""
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  affinity: {}
  envFrom: []
  env: []
  resources: {}
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []
  # Keeps /runs, and the run store in it, beyond the pod. A claim that the chart made outlives `helm uninstall`.
  persistence:
    enabled: true
    existingClaim: ""
    # Empty is the cluster's default. Several nodes need one that offers ReadWriteMany, or the pods stay pending.
    storageClass: ""
    # Empty is the mode that the claim has already, or else ReadWriteOnce for one node and ReadWriteMany for more.
    accessMode: ""
    size: 10Gi
