"""The devices that run a dense graph. Only this package imports an inference runtime."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # importing ONNX Runtime would otherwise start it
