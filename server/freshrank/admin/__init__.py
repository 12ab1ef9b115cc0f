"""The admin port: metrics, status, the status page and the benchmark endpoint."""
