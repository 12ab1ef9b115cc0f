"""A model for Triton's Python backend: each dynamic batch is one call of ONNX Runtime."""

import json
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend  # type: ignore[import-not-found]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(parameters["intra_op_thread_count"]["string_value"])
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        path = parameters["path"]["string_value"]
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        # `get_input_tensor_by_name` searches all of a request's inputs for each one.
        given = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        feeds = given[0] if len(given) == 1 else {name: np.concatenate([g[name] for g in given]) for name in given[0]}
        ends = np.cumsum([len(one["dense"]) for one in given])
        parts = np.split(self._session.run(None, feeds)[0], ends[:-1])
        return [backend.InferenceResponse([backend.Tensor("score", part)]) for part in parts]
