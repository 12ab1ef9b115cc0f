"""What the TensorRT backend adds to the CUDA one: the provider's options, and the opening of sessions that use it."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

import onnx
import xxhash

from session_group.backends.device import TENSORRT, DenseSession, DeviceTensor, Stream
from session_group.backends.tensorrt.engine_cache import EngineCache
from session_group.delta import nearest
from session_group.errors import ModelError, SettingsError
from session_group.options import GroupOptions
from session_group.plan import Engine, Plan, engine_name
from session_group.tensors import quote

_log = logging.getLogger(__name__)
_SMALLEST_BUCKET = 256
# Words of the provider's errors.
NO_PROFILE = "no associated shape profiles"
DAMAGED = "could not deserialize engine"


def engine_of(plan: Plan) -> Engine:
    if plan.engine is None:
        raise ModelError(f"TensorRT cannot run this model: {'; '.join(plan.notes)}; or set backend to cuda")
    return plan.engine


def tensorrt_buckets(largest: int) -> list[int]:
    """The batch sizes to capture. They are few, since each capture needs a runtime session of its own."""
    sizes = takewhile(lambda size: 2 * size <= largest, (_SMALLEST_BUCKET * 4**n for n in count()))
    return [*sizes, largest]


def excluded_operators(engine: Engine, options: GroupOptions) -> dict[str, str]:
    """The plan's and the setting's, with the reasons."""
    own = (node.op_type for node in onnx.ModelProto.FromString(engine.model).graph.node)
    known = {name.lower(): name for name in (*(schema.name for schema in onnx.defs.get_all_schemas()), *own)}
    excluded = dict(engine.excluded)
    for name in options.tensorrt_excluded_ops:
        if name.lower() not in known:
            hint = nearest(name, known.values())
            raise SettingsError(f"setting tensorrt_excluded_ops: there is no operator {quote(name)}; {hint}")
        excluded[known[name.lower()]] = "it is in tensorrt_excluded_ops"
    return excluded


def provider_options(engine: Engine, options: GroupOptions, folder: Path, *, inner: bool) -> dict[str, str]:
    """With `inner`, the profile also covers the values that could pass from one partition to the next.

    No precision flag is set. Without one the provider builds a strongly typed network, in which each layer has the
    type that the graph gives it; with one, TensorRT could lower the layers that the gate kept in FP32.
    """
    spans = {engine_name(name): span for name, span in engine.inputs.items() if span.least != span.most}
    spans |= engine.inner if inner else {}
    chosen = {
        "trt_min_subgraph_size": str(options.tensorrt_min_nodes),
        "trt_max_workspace_size": str(options.tensorrt_workspace_bytes),
        "trt_op_types_to_exclude": ",".join(sorted(excluded_operators(engine, options))),
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(folder),
    }
    for position, bound in enumerate(("min", "opt", "max")):
        entries = (f"{name}:{'x'.join(map(str, span[position]))}" for name, span in spans.items())
        chosen[f"trt_profile_{bound}_shapes"] = ",".join(entries)
    return {name: value for name, value in chosen.items() if value}  # the provider refuses an empty value


class Engines:
    """One group's way to TensorRT."""

    def __init__(self, plan: Plan, options: GroupOptions) -> None:
        self._engine, self._options = engine_of(plan), options
        self._excluded = excluded_operators(self._engine, options)
        self._cache = EngineCache(options.cache_dir)
        self._turn = threading.Lock()  # the first session builds, and the others find its engines in the cache
        self._inner = False

    def covers(self, inputs: Mapping[str, DeviceTensor]) -> bool:
        """The provider would rebuild an engine, inside the request, for shapes that its profile does not cover."""
        return all(
            len(shape := inputs[name].shape) == len(least)
            and all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
            for name, (least, _, most) in self._engine.inputs.items()
        )

    @contextmanager
    def opener(self, stream: Stream, device_identity: str) -> Iterator[Callable[[], DenseSession]]:
        """Gives a function that opens a session on the stream. The sessions outlive the block.

        Only the first is opened in turn with the group's other sessions, since it may build the engines.
        """
        settings = provider_options(self._engine, self._options, Path(), inner=True)
        key = xxhash.xxh3_128(self._engine.model + repr((settings, device_identity)).encode()).hexdigest()
        with tempfile.TemporaryDirectory(prefix="freshrank-") as own:
            with self._turn, self._cache.borrowed(key) as folder:
                first = [self._checked(self._open(stream, folder))]
                shutil.copytree(folder, own, dirs_exist_ok=True)
            yield lambda: first.pop() if first else self._checked(self._open(stream, Path(own)))

    def _open(self, stream: Stream, folder: Path) -> DenseSession:
        # The provider takes a cached engine only if the profile names just that engine's inputs, so the inner values
        # are added only when it asks for them.
        while True:
            try:
                settings = provider_options(self._engine, self._options, folder, inner=self._inner)
                return stream.open_session(self._engine.model, settings)
            except ModelError as error:
                if NO_PROFILE in str(error) and not self._inner:
                    self._inner = True
                elif DAMAGED in str(error) and (files := list(folder.iterdir())):
                    _log.warning("a cached TensorRT engine is damaged, and is built again")
                    for path in files:
                        path.unlink()
                else:
                    raise ModelError(
                        f"TensorRT could not build its engines: {error}; add the operator at fault to "
                        "tensorrt_excluded_ops, raise tensorrt_workspace_bytes, or set backend to cuda"
                    ) from None

    def _checked(self, session: DenseSession) -> DenseSession:
        if not session.nodes.get(TENSORRT):
            excluded = f" or what is excluded ({', '.join(sorted(self._excluded))})" if self._excluded else ""
            raise ModelError(
                f"no node was placed on TensorRT; `freshrank inspect` says why. Change tensorrt_min_nodes "
                f"({self._options.tensorrt_min_nodes}){excluded}, or set backend to cuda"
            )
        return session
