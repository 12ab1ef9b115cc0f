"""ONNX in, ONNX out: reading exports, analysing them and rewriting them. Nothing here runs a model."""
