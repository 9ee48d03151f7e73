{{- if ne (toString .Values.enabled) "false" }}
{{- if and .Values.operator.enabled .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gradlens.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.operatorLabels" (list . "Prometheus" "podMonitorSelector") | nindent 4 }}
spec:
  {{- include "gradlens.monitorSpec" (list . .Values.podMonitor) | nindent 2 }}
  podMetricsEndpoints:
    {{- include "gradlens.endpoints" (list . .Values.podMonitor) | trim | nindent 4 }}
{{- end }}
{{- end }}
