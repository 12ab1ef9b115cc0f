"""What a benchmark reports."""
