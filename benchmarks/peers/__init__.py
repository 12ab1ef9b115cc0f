"""Freshrank beside bare ONNX Runtime, Triton and MLServer: `python -m benchmarks.peers --help`."""
