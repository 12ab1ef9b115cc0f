# Give it after compose.yaml, to take updates from your own Kafka. See docs/deploying.md.
services:
  ingest:
    extends: {file: writer.yaml, service: writer}
    command:
      - ingest
      - /models/${MODEL:?set MODEL to the name of a model in MODELS}
      - --brokers=${KAFKA_BROKERS:?set KAFKA_BROKERS to HOST:PORT}
      - --topic=${KAFKA_TOPIC:?set KAFKA_TOPIC to the topic with the updates}
      - --properties=/secrets/kafka/client.properties
    volumes:
      - type: bind
        source: ${KAFKA_SECRETS:-./kafka}
        target: /secrets/kafka
        read_only: true
