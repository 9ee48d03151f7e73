# The demo's alerts show on Alertmanager's page and go nowhere. ../alertmanager/alertmanager.yml has real receivers.
route:
  receiver: nobody
  group_by: [run, namespace, job]

receivers:
  - name: nobody
