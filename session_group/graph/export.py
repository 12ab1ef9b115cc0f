"""Reads and writes ONNX exports. Weights stay in their files and never pass through a serialised protobuf."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from session_group.delta import TensorType
from session_group.errors import ModelError
from session_group.graph.scan import Span, read_skeleton
from session_group.stored import Stored
from session_group.tensors import DTYPES, Array, quote

NUMERIC: dict[int, np.dtype[np.generic]] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for name, dtype in DTYPES.items() if name != "BYTES"
}
_HOISTED_ELEMENTS = 256
_INLINE_BYTES = 4096
_ALIGNMENT = 4096


@dataclass(frozen=True)
class Export:
    """An export with its numeric initializers taken out of `model` and listed in `tensors`.

    A large Constant node counts as an initializer, under the name of its output.
    """

    model: onnx.ModelProto
    tensors: dict[str, Stored | Array]
    files: tuple[Path, ...]  # the model file, then its external data, each under the model file's folder

    def array(self, name: str) -> Array:
        tensor = self.tensors[name]
        return tensor.map() if isinstance(tensor, Stored) else tensor

    def types(self) -> dict[str, TensorType]:
        return {name: TensorType(tensor.dtype, tensor.shape) for name, tensor in self.tensors.items()}


def read_export(path: Path) -> Export:
    try:
        with path.open("rb") as file:
            skeleton, spans = read_skeleton(file)
        model = onnx.ModelProto.FromString(skeleton)
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph, outputs or operator set")
        return _take_tensors(path, model, spans)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, DecodeError) as error:
        raise ModelError(f"{path} is not a whole ONNX model: {error}") from error


def write_export(
    path: Path,
    model: onnx.ModelProto,
    types: Mapping[str, TensorType],
    blocks: Callable[[str], Iterator[Array]],
) -> None:
    """Writes an `Export.model` with the given initializers to `path` and `<path>.data`.

    `blocks(name)` gives an initializer's values in order, in pieces of any size.
    """
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    data_path = path.with_name(path.name + ".data")
    with data_path.open("wb") as file:
        for name, (dtype, shape) in types.items():
            tensor = whole.graph.initializer.add(
                name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(dtype)
            )
            size = math.prod(shape) * dtype.itemsize
            if size < _INLINE_BYTES:
                tensor.raw_data = b"".join(block.tobytes() for block in blocks(name))
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            mark_external(tensor, data_path.name, file.tell(), size)
            for block in blocks(name):
                file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        unused = not file.tell()
    if unused:
        data_path.unlink()
    path.write_bytes(whole.SerializeToString(deterministic=True))


def mark_external(tensor: TensorProto, location: str, offset: int, size: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", size)):
        tensor.external_data.add(key=key, value=str(value))


def _take_tensors(path: Path, model: onnx.ModelProto, spans: dict[int, Span]) -> Export:
    graph = model.graph
    tensors: dict[str, Stored | Array] = {}
    files = {path: None}

    def locate(tensor: TensorProto, span: Span | None = None) -> tuple[Path, Span] | None:
        if tensor.data_location != TensorProto.EXTERNAL:
            return (path, span) if span else None
        file, span = _external(path, tensor)
        files[file] = None
        return file, span

    for tensor in _nested_tensors(model):
        _inline(tensor, locate(tensor))
    others = []
    for position, tensor in enumerate(graph.initializer):
        place = locate(tensor, spans.get(position))
        if tensor.data_type not in NUMERIC:
            _inline(tensor, place)
            others.append(tensor)
        elif place:
            tensors[tensor.name] = stored = Stored(
                place[0], place[1].offset, NUMERIC[tensor.data_type], (*tensor.dims,)
            )
            if min(stored.shape, default=0) < 0 or stored.nbytes > place[1].size:
                raise ValueError(
                    f"{quote(tensor.name)} needs {stored.nbytes} bytes, and {place[0]} has {place[1].size}"
                )
        else:
            tensors[tensor.name] = numpy_helper.to_array(tensor)

    nodes = []
    for node in graph.node:
        value = node.attribute[0].t if node.op_type == "Constant" and node.attribute else TensorProto()
        if value.data_type in NUMERIC and math.prod(value.dims) >= _HOISTED_ELEMENTS:
            tensors[node.output[0]] = numpy_helper.to_array(value)
        else:
            nodes.append(node)
    defaults = {*tensors, *(tensor.name for tensor in others)}
    inputs = [value for value in graph.input if value.name not in defaults]
    bare = helper.make_graph(nodes, graph.name or "model", inputs, list(graph.output), others)
    bare.sparse_initializer.extend(graph.sparse_initializer)
    graph.CopyFrom(bare)
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer had to be an input too
    return Export(model, tensors, tuple(files))


def _external(model_path: Path, tensor: TensorProto) -> tuple[Path, Span]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = PurePosixPath(entries.get("location", "").replace("\\", "/"))
    file = model_path.parent / location
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    if location.is_absolute() or ".." in location.parts or not any(map(file.resolve().is_relative_to, homes)):
        raise ModelError(
            f"{model_path}: the external data of {quote(tensor.name)} is at {quote(str(location))}, "
            "outside the model's folder"
        )
    offset = int(entries.get("offset", 0))
    if offset < 0:
        raise ValueError(f"{quote(tensor.name)} has a negative offset")
    try:
        available = max(0, file.stat().st_size - offset)
    except FileNotFoundError as error:
        raise ModelError(
            f"{model_path} keeps its weights in {quote(str(location))}, which is missing; copy that file beside it"
        ) from error
    return file, Span(offset, min(available, int(entries.get("length", 0)) or available))


def _inline(tensor: TensorProto, place: tuple[Path, Span] | None) -> None:
    if place:
        tensor.raw_data = Stored(place[0], place[1].offset, np.dtype(np.uint8), (place[1].size,)).read().tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _nested_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor but the main graph's initializers."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    graphs = [model.graph]
    while nodes:
        for attribute in nodes.pop().attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graph.initializer
                nodes.extend(graph.node)
                graphs.append(graph)
    for graph in graphs:
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
