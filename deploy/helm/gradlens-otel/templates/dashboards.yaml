{{- if ne (toString .Values.enabled) "false" }}
{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gradlens.name" $ }}-{{ base $path | trimPrefix "gradlens-" | trimSuffix ".json" }}
  namespace: {{ default $.Release.Namespace $.Values.dashboards.namespace | quote }}
  labels:
    {{- merge (deepCopy $.Values.dashboards.labels) (include "gradlens.labels" $ | fromYaml) | toYaml | nindent 4 }}
  annotations: {{ toJson $.Values.dashboards.annotations }}
data:
  {{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
