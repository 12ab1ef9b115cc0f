# Give it after compose.yaml, to keep tables in your own Valkey or Redis. See docs/deploying.md.
x-password: &password
  FRESHRANK_REMOTE_PASSWORD:

services:
  freshrank:
    command:
      - serve
      - /models
      - --set=remote_store=${REMOTE_STORE:?set REMOTE_STORE to a URL such as redis://HOST:6379}
    environment: *password

  sync:
    extends: {file: writer.yaml, service: writer}
    command:
      - sync
      - /models/${MODEL:?set MODEL to the name of a model in MODELS}
      - --to=${REMOTE_STORE}
      - --follow
    environment: *password
