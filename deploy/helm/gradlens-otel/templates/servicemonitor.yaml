{{- if ne (toString .Values.enabled) "false" }}
{{- if (.Values.serviceMonitor).enabled }}
{{- if not .Values.operator.enabled }}{{ fail "serviceMonitor needs the Prometheus operator." }}{{ end }}
{{- if and .Values.job.enabled .Values.podMonitor.enabled }}
{{- fail "serviceMonitor and podMonitor would both scrape the job, which would count twice. Set podMonitor.enabled=false." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gradlens.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.operatorLabels" (list . "Prometheus" "serviceMonitorSelector") | nindent 4 }}
spec:
  {{- include "gradlens.monitorSpec" (list . .Values.serviceMonitor) | nindent 2 }}
  endpoints:
    {{- include "gradlens.endpoints" (list . .Values.serviceMonitor) | trim | nindent 4 }}
{{- end }}
{{- end }}
