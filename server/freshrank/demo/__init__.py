"""`freshrank demo`: train a ranker, serve it, and keep it fresh while the rest of the ratings are replayed."""
