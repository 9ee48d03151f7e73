{{- if ne (toString .Values.enabled) "false" }}
{{- if and .Values.rules.enabled .Values.operator.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gradlens.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.operatorLabels" (list . "Prometheus" "ruleSelector") | nindent 4 }}
spec:
  {{- include "gradlens.rules" . | nindent 2 }}
{{- else if .Values.rules.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gradlens.name" . }}-rules
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.labels" . | nindent 4 }}
data:
  alerts.yml: |
    {{- include "gradlens.rules" . | nindent 4 }}
{{- end }}
{{- end }}
