"""A dense graph in ONNX Runtime, on a GPU stream that is ours."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from session_group.backends.device import CUDA, TENSORRT, DeviceTensor
from session_group.backends.runtime import CPU, as_tensors, explain, open_session, session_options
from session_group.errors import CapacityError, FreshrankError, NotOnDeviceError
from session_group.plan import engine_name
from session_group.tensors import Array

# These copy to or from the host, or steer by values, in the middle of a run.
_NOT_CAPTURABLE = {"MemcpyFromHost", "MemcpyToHost", "If", "Loop", "Scan", "NonZero", "Compress", "Unique"}
_FULL = re.compile(r"Failed to allocate memory|out of memory|ALLOC_FAILED|allocation failed")
_LIBRARY_FAILED = re.compile(r"(CUDA|CUBLAS|CUDNN|CUFFT|CURAND) (failure|error)|cudaError|TensorRT EP")


class GpuSession:
    provider, device = CUDA, "cuda"

    def __init__(
        self, model: bytes, gpu: int, stream: Any, tensorrt: Mapping[str, str] | None, *, tf32: bool = True
    ) -> None:
        """`stream` has the address of a CUDA stream as its `ptr`."""
        self._gpu, self._name = gpu, str if tensorrt is None else engine_name
        options = session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # those fusions can saturate
        common = {"device_id": str(gpu), "user_compute_stream": str(stream.ptr)}
        providers = list(dict([(self.provider, common | {"use_tf32": str(int(tf32))}), CPU]).items())
        self.operators: set[str] = set()  # of the graph as it runs, which TensorRT does not show
        if tensorrt is None:
            with tempfile.TemporaryDirectory(prefix="freshrank-") as folder:
                # The copies between host and device are added after the assignment, so only this file shows them.
                options.optimized_model_filepath = str(placed := Path(folder) / "placed.onnx")
                self._session = open_session(model, options, providers)
                self.operators = {node.op_type for node in onnx.load(placed).graph.node}
        else:
            # An optimiser would make values that the profiles do not name.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._session = open_session(model, options, [(TENSORRT, {**tensorrt, **common}), *providers])
        self._stream = stream  # set after the session, so that it is released after it
        parts = self._session.get_provider_graph_assignment_info()
        self.nodes = Counter(part.ep_name for part in parts for _ in part.get_nodes())
        homes = {memory.name.lower() for memory in self._session.get_input_memory_infos() if memory}
        # Such an input is copied once, when it is bound.
        self._copies_inputs = bool(homes & {"cpu", "cudapinned"} - {self.device})
        self.why_not_capturable: str | None = None
        if found := sorted(_NOT_CAPTURABLE & self.operators):
            self.why_not_capturable = f"it has a {found[0]} node"
        elif tensorrt is not None and len(parts) > 1:
            self.why_not_capturable = "it is not one TensorRT engine"
        elif self._copies_inputs:
            self.why_not_capturable = "it takes an input on the host"
        self._queue_only = onnxruntime.RunOptions()
        self._queue_only.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._kept, self._kept_inputs = self._session.io_binding(), dict[str, DeviceTensor]()

    def run(self, inputs: Mapping[str, DeviceTensor]) -> list[Array]:
        """Only the inputs that have moved or changed shape are bound again, which the weights never do."""
        before, self._kept_inputs = {} if self._copies_inputs else self._kept_inputs, {}
        self._bind_inputs(self._kept, {name: tensor for name, tensor in inputs.items() if before.get(name) != tensor})
        self._kept_inputs = dict(inputs)
        self._kept.clear_binding_outputs()  # or the last run's would be written to, whatever their shapes
        for name in self._outputs:
            self._kept.bind_output(name, "cpu")
        self._run(self._kept, None)
        return as_tensors(self._kept.copy_outputs_to_cpu())

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        self._bind_inputs(binding := self._session.io_binding(), inputs)
        for name, (address, dtype, shape) in outputs.items():
            binding.bind_output(self._name(name), self.device, self._gpu, dtype.type, list(shape), address)
        return lambda: self._run(binding, self._queue_only)

    def _bind_inputs(self, binding: Any, inputs: Mapping[str, DeviceTensor]) -> None:
        for name, (address, dtype, shape) in inputs.items():
            binding.bind_input(self._name(name), self.device, self._gpu, dtype.type, list(shape), address)

    def _run(self, binding: Any, options: Any) -> None:
        try:
            self._session.run_with_iobinding(binding, options)
        except Exception as error:
            raise run_error(error, self._gpu) from None


def run_error(error: Exception, gpu: int) -> FreshrankError:
    """A library's failure is not the caller's fault. Whether it has cost the device, only the next wait can tell."""
    if _FULL.search(str(error)):
        return CapacityError(f"GPU {gpu} is full: {explain(error)}; lower max_batch_rows")
    if _LIBRARY_FAILED.search(str(error)):
        return FreshrankError(f"GPU {gpu} failed to run the batch: {explain(error)}")
    return NotOnDeviceError(f"the model cannot run this request: {explain(error)}")
