{{- if and .Values.operator.enabled .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gradlens.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.operatorLabels" (list . "Prometheus" "podMonitorSelector") | nindent 4 }}
spec:
  selector:
    matchLabels:
      gradlens-otel/scrape: "true"
  namespaceSelector:
    {{- with .Values.podMonitor.namespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  podMetricsEndpoints:
    {{- range until (max .Values.podMonitor.localRanks .Values.job.processesPerNode | int) }}
    - port: gradlens-{{ . }}
      interval: {{ $.Values.podMonitor.interval }}
      {{- with $.Values.token.secretName }}
      authorization:
        credentials: {name: {{ quote . }}, key: {{ quote $.Values.token.key }}}
      {{- end }}
    {{- end }}
{{- end }}
