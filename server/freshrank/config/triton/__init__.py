"""A Triton model's `config.pbtxt`. Each field is honoured, or is logged as unused, or fails the model."""

TRITON_CONFIG = "config.pbtxt"
