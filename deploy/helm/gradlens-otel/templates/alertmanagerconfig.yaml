{{- if ne (toString .Values.enabled) "false" }}
{{- with .Values.alertmanagerConfig }}
{{- if .enabled }}
{{- if not $.Values.operator.enabled }}{{ fail "alertmanagerConfig needs the Prometheus operator." }}{{ end }}
{{- if not (or .slack.secretName .webhook.secretName .pagerduty.secretName) }}
{{- fail "alertmanagerConfig needs a secretName under slack, webhook or pagerduty." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: {{ include "gradlens.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gradlens.operatorLabels" (list $ "Alertmanager" "alertmanagerConfigSelector") | nindent 4 }}
spec:
  route:
    receiver: everything
    matchers: [{name: alertname, matchType: "=~", value: Gradlens.+}]
    groupBy: [run, namespace, job]
    groupWait: 10s
    groupInterval: 1m
    repeatInterval: 4h
    routes:
      # These stop firing when they expire, with the run as dead as before, so their end is not sent.
      {{- $expiring := `{name: alertname, matchType: "=~", value: GradlensRunDied|GradlensCrashLoop|GradlensEndUnseen}` }}
      {{- $critical := `{name: severity, matchType: "=", value: critical}` }}
      {{- if .pagerduty.secretName }}
      - receiver: critical-no-end
        matchers: [{{ $expiring }}, {{ $critical }}]
        continue: true
      {{- end }}
      - receiver: everything-no-end
        matchers: [{{ $expiring }}]
      {{- if .pagerduty.secretName }}
      - receiver: critical
        matchers: [{{ $critical }}]
        continue: true
      {{- end }}
      - receiver: everything
  inhibitRules:
    - sourceMatch:
        - {name: alertname, matchType: "=~", value: Gradlens.+}
        - {name: severity, matchType: "=", value: critical}
      targetMatch:
        - {name: alertname, matchType: "=~", value: Gradlens.+}
        - {name: severity, matchType: "=", value: warning}
      equal: [run, namespace, job]
    - sourceMatch:
        - {name: alertname, matchType: "=~", value: GradlensNonFinite|GradlensExplodingGradients}
        - {name: severity, matchType: "=", value: critical}
      targetMatch: [{name: alertname, matchType: "=", value: GradlensLossDivergence}]
      equal: [run, namespace, job]
    - sourceMatch: [{name: alertname, matchType: "=", value: GradlensRunDied}]
      targetMatch: [{name: alertname, matchType: "=", value: GradlensRunStalled}]
      equal: [run, namespace, job]
  {{- /* An alert also ends when its run does, so nothing here says "resolved" or is green. To Slack, <...> is markup. */}}
  {{- $state := `{{ if ne .Status "firing" }}no longer {{ end }}firing` }}
  {{- $escaped := `| reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;"` }}
  {{- $title := printf "[%s] {{ or .GroupLabels.run .CommonLabels.alertname %s }}" $state $escaped }}
  {{- $config := . }}
  receivers:
    {{- range $suffix := list "" "-no-end" }}
    {{- with $config }}
    - name: everything{{ $suffix }}
      {{- if .slack.secretName }}
      slackConfigs:
        - apiURL: {name: {{ quote .slack.secretName }}, key: {{ quote .slack.key }}}
          sendResolved: {{ not $suffix }}
          color: {{ quote `{{ if eq .Status "firing" }}danger{{ end }}` }}
          title: {{ quote $title }}
          fallback: {{ quote $title }}
          text: {{ printf "{{ range .Alerts }}*{{ .Labels.alertname }}* (%s): {{ .Annotations.description %s }}\n{{ .Annotations.dashboard_url }}\n{{ end }}" $state $escaped | quote }}
      {{- end }}
      {{- if .webhook.secretName }}
      webhookConfigs:
        - urlSecret: {name: {{ quote .webhook.secretName }}, key: {{ quote .webhook.key }}}
          sendResolved: {{ not $suffix }}
      {{- end }}
    {{- if .pagerduty.secretName }}
    - name: critical{{ $suffix }}
      pagerdutyConfigs:
        - routingKey: {name: {{ quote .pagerduty.secretName }}, key: {{ quote .pagerduty.key }}}
          sendResolved: {{ not $suffix }}
          severity: critical
          {{- /* PagerDuty refuses an event without a summary, and nothing is firing in a resolve. */}}
          description: {{ quote "{{ range .Alerts.Firing }}{{ .Annotations.description }} {{ else }}No longer firing:{{ range .Alerts }} {{ .Labels.alertname }}{{ end }}{{ end }}" }}
    {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
