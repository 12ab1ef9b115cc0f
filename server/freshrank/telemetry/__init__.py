"""What the server records about requests: metrics, timelines and log lines."""
