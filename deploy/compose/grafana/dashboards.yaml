apiVersion: 1
providers:
  - name: freshrank
    type: file
    options:
      path: /etc/grafana/dashboards
