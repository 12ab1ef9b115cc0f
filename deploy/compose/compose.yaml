# MODELS=/path/to/models docker compose -f deploy/compose/compose.yaml up --build
# Nothing here asks for a password, so every port is published on loopback only.
name: freshrank

services:
  freshrank:
    image: freshrank:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    volumes:
      - type: bind
        source: ${MODELS:?set MODELS to the absolute path of a model repository}
        target: /models
        read_only: true
      - scratch:/tmp

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/freshrank/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/freshrank.json
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/freshrank.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/freshrank.yaml:ro
      - ../helm/freshrank/files/dashboard.json:/etc/grafana/dashboards/freshrank.json:ro

volumes:
  scratch:
  prometheus:
