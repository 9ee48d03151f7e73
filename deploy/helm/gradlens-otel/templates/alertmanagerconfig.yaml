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
    {{- if .pagerduty.secretName }}
    routes:
      - receiver: critical
        matchers: [{name: severity, matchType: "=", value: critical}]
        continue: true
      - receiver: everything
    {{- end }}
  inhibitRules:
    - sourceMatch:
        - {name: alertname, matchType: "=~", value: Gradlens.+}
        - {name: severity, matchType: "=", value: critical}
      targetMatch:
        - {name: alertname, matchType: "=~", value: Gradlens.+}
        - {name: severity, matchType: "=", value: warning}
      equal: [run, namespace, job]
    - sourceMatch: [{name: alertname, matchType: "=~", value: GradlensNonFinite|GradlensExplodingGradients}]
      targetMatch: [{name: alertname, matchType: "=", value: GradlensLossDivergence}]
      equal: [run, namespace, job]
    - sourceMatch: [{name: alertname, matchType: "=", value: GradlensRunDied}]
      targetMatch: [{name: alertname, matchType: "=", value: GradlensRunStalled}]
      equal: [run, namespace, job]
  receivers:
    - name: everything
      {{- if .slack.secretName }}
      slackConfigs:
        - apiURL: {name: {{ quote .slack.secretName }}, key: {{ quote .slack.key }}}
          sendResolved: true
          title: {{ quote "[{{ .Status }}] {{ or .GroupLabels.run .CommonLabels.alertname }}" }}
          text: {{ quote "{{ range .Alerts }}*{{ .Labels.alertname }}* ({{ .Status }}): {{ .Annotations.description }}\n{{ .Annotations.dashboard_url }}\n{{ end }}" }}
      {{- end }}
      {{- if .webhook.secretName }}
      webhookConfigs:
        - urlSecret: {name: {{ quote .webhook.secretName }}, key: {{ quote .webhook.key }}}
          sendResolved: true
      {{- end }}
    {{- if .pagerduty.secretName }}
    - name: critical
      pagerdutyConfigs:
        - routingKey: {name: {{ quote .pagerduty.secretName }}, key: {{ quote .pagerduty.key }}}
          sendResolved: true
          severity: critical
          {{- /* PagerDuty refuses an event without a summary, and nothing is firing in a resolve. */}}
          description: {{ quote "{{ range .Alerts.Firing }}{{ .Annotations.description }} {{ else }}Resolved:{{ range .Alerts }} {{ .Labels.alertname }}{{ end }}{{ end }}" }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
