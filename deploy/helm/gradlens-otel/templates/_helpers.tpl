{{/* Short enough for a pod's host name, which adds a digest and an index. */}}
{{- define "gradlens.name" -}}
{{- $name := default .Release.Name .Values.fullnameOverride | replace "." "-" -}}
{{- if gt (len $name) 38 }}{{ $name = printf "%s-%s" (trunc 32 $name) (sha256sum $name | trunc 5) }}{{ end -}}
{{- $prefix := default "gradlens" .Values.nameOverride -}}
{{- if or .Values.fullnameOverride (hasPrefix $prefix $name) }}{{ $name }}{{ else }}{{ printf "%s-%s" $prefix $name | trunc 47 | trimSuffix "-" }}{{ end -}}
{{- end }}

{{- define "gradlens.selector" -}}
app.kubernetes.io/name: {{ default .Chart.Name .Values.nameOverride }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gradlens.labels" -}}
{{- $ours := dict "app.kubernetes.io/managed-by" .Release.Service "app.kubernetes.io/version" .Chart.AppVersion -}}
{{- merge $ours (include "gradlens.selector" . | fromYaml) (default dict .Values.commonLabels) | toYaml -}}
{{- end }}

{{/*
Our labels, and those without which the operator silently ignores an object.
Takes the root, the kind that selects the object, and the name of its selector.
*/}}
{{- define "gradlens.operatorLabels" -}}
{{- $root := index . 0 }}{{ $kind := index . 1 }}{{ $selector := index . 2 -}}
{{- $wanted := deepCopy $root.Values.operator.labels -}}
{{- if not $wanted -}}
  {{- if $root.Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" $kind) -}}
    {{- range (lookup "monitoring.coreos.com/v1" $kind "" "").items -}}
      {{- $wanted = merge $wanted (dig "spec" $selector "matchLabels" dict .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $wanted = default (dict "release" "kube-prometheus-stack") $wanted -}}
{{- merge $wanted (include "gradlens.labels" $root | fromYaml) | toYaml -}}
{{- end }}

{{/* Takes a number of processes. */}}
{{- define "gradlens.ports" -}}
{{- range until (int .) }}
- {name: gradlens-{{ . }}, containerPort: {{ add 19640 . }}}
{{- end }}
{{- end }}

{{/* Takes the root, and the values of a PodMonitor or a ServiceMonitor. Gives the spec up to its endpoints' key. */}}
{{- define "gradlens.monitorSpec" -}}
{{- $root := index . 0 }}{{ $given := index . 1 -}}
selector:
  matchLabels:
    gradlens-otel/scrape: "true"
namespaceSelector:
  {{- with $given.namespaces }}
  matchNames: {{ ternary (append . $root.Release.Namespace | uniq) . $root.Values.job.enabled | toJson }}
  {{- else }}
  any: true
  {{- end }}
{{- range list "podTargetLabels" "targetLabels" "sampleLimit" }}
{{- if get $given . }}
{{ . }}: {{ toJson (get $given .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the same. */}}
{{- define "gradlens.endpoints" -}}
{{- $root := index . 0 }}{{ $given := index . 1 -}}
{{- range until (max $given.localRanks $root.Values.job.processesPerNode | int) }}
- port: gradlens-{{ . }}
  interval: {{ $given.interval }}
  {{- range list "scheme" "tlsConfig" "relabelings" "metricRelabelings" }}
  {{- if get $given . }}
  {{ . }}: {{ toJson (get $given .) }}
  {{- end }}
  {{- end }}
  {{- with $root.Values.token.secretName }}
  authorization:
    credentials: {name: {{ quote . }}, key: {{ quote $root.Values.token.key }}}
  {{- end }}
{{- end }}
{{- end }}

{{/* The rules are data here, so Helm leaves Prometheus's own templates in them alone. */}}
{{- define "gradlens.rules" -}}
{{- $given := .Values.rules }}{{ $rules := list }}{{ $names := list -}}
{{- $groups := (.Files.Get "files/alerts.yml" | fromYaml).groups -}}
{{- range list "severity" "kind" -}}
  {{- if hasKey (default dict $given.additionalRuleLabels) . }}{{ fail (printf "rules.additionalRuleLabels: each alert sets %s itself." .) }}{{ end -}}
{{- end -}}
{{- $wait := 0 }}{{ $seconds := dict "ms" 0 "s" 1 "m" 60 "h" 3600 "d" 86400 "w" 604800 "y" 31536000 -}}
{{- range regexFindAll "[0-9]+(ms|[smhdwy])" (get $given.for "GradlensRunDied") -1 -}}
  {{- $wait = add $wait (mul (regexFind "[0-9]+" . | atoi) (get $seconds (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- if ge (int $wait) 21600 }}{{ fail "rules.for.GradlensRunDied must be under 6h, after which a dead run is forgotten." }}{{ end -}}
{{- range (first $groups).rules -}}
  {{- $names = append $names .alert -}}
  {{- $_ := set .annotations "dashboard_url" (.annotations.dashboard_url | replace "http://localhost:3000" (trimSuffix "/" $given.grafanaUrl)) -}}
  {{- $runbook := .annotations.runbook_url | replace "http://localhost:3000" (trimSuffix "/" $given.grafanaUrl) -}}
  {{- if $given.runbookUrl }}{{ $runbook = printf "%s#%s" $given.runbookUrl (lower .alert) }}{{ end -}}
  {{- $_ := set .annotations "runbook_url" $runbook -}}
  {{- $_ := merge .labels (default dict $given.additionalRuleLabels) -}}
  {{- if hasKey $given.for .alert }}{{ $_ := set . "for" (get $given.for .alert) }}{{ end -}}
  {{- if not (has .alert $given.disabled) }}{{ $rules = append $rules . }}{{ end -}}
{{- end -}}
{{- range concat $given.disabled (keys $given.for) -}}
  {{- if not (has . $names) }}{{ fail (printf "rules: there is no alert %s. There are: %s" . (join ", " $names)) }}{{ end -}}
{{- end -}}
{{- dict "groups" (prepend (rest $groups) (dict "name" "gradlens" "rules" $rules)) | toYaml -}}
{{- end }}

{{/* Takes the job's values. */}}
{{- define "gradlens.checkResuming" -}}
{{- if .resumeWith -}}
  {{- if not (regexMatch "[{](checkpoint|folder)[}]|=." .resumeWith) -}}
    {{- fail "job.resumeWith must contain {checkpoint}, as in '--resume {checkpoint}'." -}}
  {{- end -}}
  {{- $kept := .persistence.enabled -}}
  {{- range .env }}{{ if eq .name "GRADLENS_DIRECTORY" }}{{ $kept = true }}{{ end }}{{ end -}}
  {{- if not $kept -}}
    {{- fail "job.resumeWith needs a store that outlives the pods. Set job.persistence.enabled=true, or set GRADLENS_DIRECTORY in job.env to a volume that all nodes share." -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The mode of the chart's own claim. Kubernetes lets nobody change that of a claim that exists. */}}
{{- define "gradlens.accessMode" -}}
{{- $name := include "gradlens.name" . }}{{ $several := gt (int .Values.job.nodes) 1 -}}
{{- $present := lookup "v1" "PersistentVolumeClaim" .Release.Namespace $name | dig "spec" "accessModes" list | first -}}
{{- $mode := coalesce .Values.job.persistence.accessMode $present (ternary "ReadWriteMany" "ReadWriteOnce" $several) -}}
{{- if and $several $present (ne $present "ReadWriteMany") -}}
  {{- fail (printf "The claim %s is %s, so several nodes cannot share it. Name one that they can in job.persistence.existingClaim, or delete it and the runs on it." $name $present) -}}
{{- else if and $several (ne $mode "ReadWriteMany") -}}
  {{- fail (printf "job.persistence.accessMode is %s, so several nodes cannot share the claim. Leave it empty, or set job.persistence.enabled=false." $mode) -}}
{{- end -}}
{{- $mode -}}
{{- end }}
