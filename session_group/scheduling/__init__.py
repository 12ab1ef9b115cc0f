"""Which requests are admitted, which run together, and where the sessions run. Nothing here runs a model."""
