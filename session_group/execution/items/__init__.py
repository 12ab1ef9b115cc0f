"""Computes each item once, and ranks whole catalogues. A model with no feature set imports none of this."""
