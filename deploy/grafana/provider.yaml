apiVersion: 1
providers:
  - name: Tutti
    type: file
    options:
      path: /etc/grafana/boards
