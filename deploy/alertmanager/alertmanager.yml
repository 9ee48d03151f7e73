# Critical alerts go to PagerDuty and Slack, warnings to Slack, and all of them to a webhook.
# Put your secrets in the files named below, and delete the routes that you do not use.
route:
  receiver: webhook
  group_by: [run, namespace, job] # a fault that trips several alerts is one message
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    # These stop firing when they expire, with the run as dead as before, so their end is not sent.
    - matchers: ['alertname=~"GradlensRunDied|GradlensCrashLoop|GradlensEndUnseen"']
      routes:
        - matchers: ['severity="critical"']
          receiver: pagerduty-no-end
          continue: true
        - receiver: slack-no-end
          continue: true
        - receiver: webhook-no-end
    - matchers: ['severity="critical"']
      receiver: pagerduty
      continue: true
    - matchers: ['severity=~"critical|warning"']
      receiver: slack
      continue: true
    - receiver: webhook

inhibit_rules:
  # While a run has a critical fault, its warnings are only symptoms.
  - source_matchers: ['alertname=~"Gradlens.+"', 'severity="critical"']
    target_matchers: ['alertname=~"Gradlens.+"', 'severity="warning"']
    equal: [run, namespace, job]
  # The loss follows the gradients, and the alert on the gradients names the layer.
  - source_matchers: ['alertname=~"GradlensNonFinite|GradlensExplodingGradients"', 'severity="critical"']
    target_matchers: ['alertname="GradlensLossDivergence"']
    equal: [run, namespace, job]
  # When one rank dies, the others wait for it.
  - source_matchers: ['alertname="GradlensRunDied"']
    target_matchers: ['alertname="GradlensRunStalled"']
    equal: [run, namespace, job]

receivers:
  - name: webhook
    webhook_configs:
      - &webhook
        url: http://127.0.0.1:5001/

  - name: slack
    slack_configs:
      - &slack
        api_url_file: /etc/alertmanager/secrets/slack-url
        send_resolved: true
        # An alert also ends when its run does, so nothing here says "resolved" or is green. To Slack, <...> is markup.
        color: '{{ if eq .Status "firing" }}danger{{ end }}'
        title: &title '[{{ if ne .Status "firing" }}no longer {{ end }}firing] {{ or .GroupLabels.run .CommonLabels.alertname | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}'
        fallback: *title
        text: |-
          {{ range .Alerts }}*{{ .Labels.alertname }}* ({{ if ne .Status "firing" }}no longer {{ end }}firing): {{ .Annotations.description | reReplaceAll "&" "&amp;" | reReplaceAll "<" "&lt;" | reReplaceAll ">" "&gt;" }}
          Dashboard: {{ .Annotations.dashboard_url }}
          Runbook: {{ .Annotations.runbook_url }}
          {{ end }}

  - name: pagerduty
    pagerduty_configs:
      - &pagerduty
        routing_key_file: /etc/alertmanager/secrets/pagerduty-key
        severity: critical
        # PagerDuty refuses an event without a summary, and nothing is firing in a resolve.
        description: "{{ range .Alerts.Firing }}{{ .Annotations.description }} {{ else }}No longer firing:{{ range .Alerts }} {{ .Labels.alertname }}{{ end }}{{ end }}"

  - name: webhook-no-end
    webhook_configs: [{<<: *webhook, send_resolved: false}]
  - name: slack-no-end
    slack_configs: [{<<: *slack, send_resolved: false}]
  - name: pagerduty-no-end
    pagerduty_configs: [{<<: *pagerduty, send_resolved: false}]
