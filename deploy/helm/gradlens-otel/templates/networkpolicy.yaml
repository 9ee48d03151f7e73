{{- if ne (toString .Values.enabled) "false" }}
{{- if .Values.networkPolicy.enabled }}
{{- if not .Values.job.enabled }}{{ fail "networkPolicy covers the chart's own job, so it needs job.enabled." }}{{ end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gradlens.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gradlens.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gradlens.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Collectives use ports that are chosen at run time.
    - from:
        - podSelector:
            matchLabels:
              {{- include "gradlens.selector" . | nindent 14 }}
    - from:
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
      ports:
        {{- range until (int .Values.job.processesPerNode) }}
        - port: {{ add 19640 . }}
        {{- end }}
{{- end }}
{{- end }}
