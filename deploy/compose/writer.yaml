# What `sync` and `ingest` have in common. compose.remote.yaml and compose.kafka.yaml extend it.
services:
  writer:
    image: freshrank:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    user: ${WRITER:-10001:10001}
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    healthcheck:
      disable: true
    volumes:
      - type: bind
        source: ${MODELS:?set MODELS to the absolute path of a model repository}
        target: /models
      - /tmp
