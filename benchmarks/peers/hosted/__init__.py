"""Code that runs inside a peer's own environment, and so imports nothing from this project."""
