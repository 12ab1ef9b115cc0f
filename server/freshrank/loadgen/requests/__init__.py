"""Makes a benchmark's requests, and their bytes for each protocol."""
