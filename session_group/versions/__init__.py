"""How a delta becomes the next version, and the checks that a version passes before it serves."""
