"""Ranks whole catalogues. It is imported for the first request that asks for that."""
