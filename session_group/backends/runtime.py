"""ONNX Runtime sessions, made the same way for every backend."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import onnxruntime

from session_group.backends.arena import ArenaRuns, is_arena_full, own_arena
from session_group.errors import DeviceError, InvalidRequestError, ModelError, TooLargeError
from session_group.tensors import Array

CPU: tuple[str, dict[str, str]] = ("CPUExecutionProvider", {})
_FATAL_ONLY = 4  # failures arrive as exceptions; printed too, they would let callers fill the log
_SOURCE_LINE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cu):\d+ (?:[^\n]*?\) (?:const )?(?:\[with .*?\] )?)?"
)

VERSION: str = onnxruntime.__version__
onnxruntime.set_default_logger_severity(_FATAL_ONLY)
onnxruntime.disable_telemetry_events()


def session_options(threads: int = 1, cpus: Sequence[int] = ()) -> Any:
    """The calling thread is one of the `threads`, and pins itself. The others may run on any of `cpus`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if cpus and threads > 1:
        each = ",".join(str(cpu + 1) for cpu in cpus)
        options.add_session_config_entry("session.intra_op_thread_affinities", ";".join([each] * (threads - 1)))
    return options


def open_session(model: bytes, options: Any, providers: Sequence[tuple[str, dict[str, str]]] = (CPU,)) -> Any:
    try:
        session = onnxruntime.InferenceSession(model, options, providers=list(providers), enable_fallback=False)
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot load the model: {explain(error)}") from None
    session.disable_fallback()
    if missing := [name for name, _ in providers if name not in session.get_providers()]:
        raise DeviceError(f"ONNX Runtime could not start its {missing[0]}")
    return session


def explain(error: Exception) -> str:
    return " ".join(_SOURCE_LINE.sub("", str(error)[:4000]).split())[:600]


class CpuGraph:
    """One graph on the CPU. Any number of threads may run it at once."""

    def __init__(
        self,
        model: bytes,
        weights: Mapping[str, Array] | None = None,
        threads: int = 1,
        cpus: Sequence[int] = (),
        *,
        optimise: bool = True,
        max_bytes: int | None = None,
    ) -> None:
        """`max_bytes` limits the values that its runs hold at once, beside the weights."""
        options = session_options(threads, cpus)
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # These replace the initializers before constant folding and prepacking, which `add_initializer` does not.
        self._weights = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in (weights or {}).items()}
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        weight_bytes = len(model) + sum(array.nbytes for array in (weights or {}).values())
        with own_arena(options, max_bytes + 2 * weight_bytes) if max_bytes else nullcontext():  # as given, and packed
            self._session = open_session(model, options)
        self.inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]
        # The Python wrapper repeats checks of the native session, at a cost that grows with the square of the inputs.
        run = getattr(self._session, "_sess", self._session).run
        self._run, self._max_bytes = ArenaRuns(run).run if max_bytes else run, max_bytes

    def run(self, feeds: Mapping[str, Array]) -> list[Any]:
        try:
            results: list[Any] = self._run(self.outputs, feeds, None)
        except Exception as error:
            if is_arena_full(error):
                raise TooLargeError(
                    f"the request needs more than the {self._max_bytes} bytes of memory that max_batch_bytes allows"
                ) from None
            raise InvalidRequestError(f"the model cannot run this request: {explain(error)}") from None
        return results


def as_tensors(results: list[Any]) -> list[Array]:
    """Stacks each output that is a sequence."""
    try:
        return [result if type(result) is np.ndarray else np.array(result) for result in results]
    except ValueError:
        raise InvalidRequestError(
            "an output is a sequence of tensors with unequal shapes, and cannot be sent"
        ) from None
