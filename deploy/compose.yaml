# Needs the secrets in deploy/.env; docs/deployment.md has the command that makes them.
name: tutti

x-tutti: &tutti
  restart: unless-stopped
  # Longer than --drain-timeout, so that running replies finish or move.
  stop_grace_period: 135s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *tutti
  # Compose then stops workers first, while the coordinator can still deliver their replies.
  depends_on: [coordinator]
  environment:
    TUTTI_JOIN: coordinator:50051
    TUTTI_JOIN_TOKEN: ${JOIN_TOKEN:?make deploy/.env first}
    TUTTI_MODEL: ${MODEL:-SmolLM2-135M-Instruct}
    HF_TOKEN: ${HF_TOKEN:-}
  # Workers on one machine download a model once.
  volumes: ["weights:/data/.cache"]

services:
  redis:
    image: redis:8-alpine
    restart: unless-stopped
    user: redis
    # The password arrives on standard input, which keeps it out of the process list.
    command:
      - sh
      - -c
      - |
        exec redis-server - --port 6379 --dir /data --appendonly yes <<END
        requirepass $$REDISCLI_AUTH
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?make deploy/.env first}
    healthcheck:
      test: [CMD, sh, -c, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s
    volumes: ["redis:/data"]

  coordinator:
    <<: *tutti
    image: tutti-coordinator
    build: {context: .., dockerfile: deploy/docker/coordinator.Dockerfile}
    depends_on:
      redis: {condition: service_healthy}
    environment:
      TUTTI_REDIS: redis://:${REDIS_PASSWORD}@redis:6379
      TUTTI_ADVERTISE: ${ADVERTISE:-coordinator}
      TUTTI_ALLOW_HOST: coordinator ${ALLOW_HOSTS:-}
    secrets:
      - {source: cluster, target: /data/secrets.json, uid: "10001", gid: "10001", mode: 0400}
    ports:
      - ${PUBLISH:-127.0.0.1}:8000:8000
      - ${PUBLISH:-127.0.0.1}:50051:50051
    volumes: ["coordinator:/data"]

  worker:
    <<: *worker
    image: tutti-worker-cpu
    build: {context: .., dockerfile: deploy/docker/cpu.Dockerfile}

  worker-cuda:
    <<: *worker
    profiles: [cuda]
    image: tutti-worker-cuda
    build: {context: .., dockerfile: deploy/docker/cuda.Dockerfile}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets:
      - {source: api-key, target: /etc/prometheus/tutti-api-key}
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?make deploy/.env first}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["${PUBLISH:-127.0.0.1}:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/tutti.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/tutti.yaml:ro
      - ./grafana/tutti.json:/etc/grafana/boards/tutti.json:ro
      - grafana:/var/lib/grafana

secrets:
  cluster: {environment: SECRETS_JSON}
  api-key: {environment: API_KEY}

volumes:
  coordinator:
  grafana:
  prometheus:
  redis:
  weights:
