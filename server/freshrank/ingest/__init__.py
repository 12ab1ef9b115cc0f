"""Updates from a Kafka topic: their form, the trainer's producer, and `freshrank ingest`."""
