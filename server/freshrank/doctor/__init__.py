"""`freshrank doctor`: what this machine has for Freshrank, and whether it works."""
