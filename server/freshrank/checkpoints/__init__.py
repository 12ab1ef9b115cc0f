"""A model's versions: their format, the stores that hold them, and those who write them."""
