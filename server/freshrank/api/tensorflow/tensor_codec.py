"""A PredictRequest's TensorProtos to a layout and its bytes, and outputs to a PredictResponse."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from freshrank.api import protocol
from freshrank.api.header_cache import HeaderCache
from freshrank.api.http.large_bodies import fixed_bytes
from freshrank.api.options import Limits
from freshrank.api.tensorflow import messages
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import DTYPES, MAX_INPUTS, Entry, Layout, Tensor, quote

_LENGTH_BYTES = 4  # in front of each packed string
_MAX_VARINT_BITS = 35


class TensorDecoder:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._layouts: HeaderCache[Layout] = HeaderCache()

    def read_layout(self, request: Any) -> tuple[Layout, list[Any], int]:
        """The layout, its tensors in order, and the bytes that they make beyond the text of the strings that were sent.

        A tensor's last value stands for any that are missing, so a short request can make far more than it holds.
        """
        names = sorted(request.inputs)  # a map has no order, and only equal layouts share a cached binding
        tensors = [request.inputs[name] for name in names]
        key = *names, *[one.dtype for one in tensors], *[one.tensor_shape.SerializeToString() for one in tensors]
        if (layout := self._layouts.get(key)) is None:
            layout = Layout(map(_entry, names, tensors))
            self._layouts.put(key, layout, len(layout.key) + sum(map(len, key[2 * len(names) :])), len(names))
        size = fixed_bytes(layout)
        if -1 in layout.sizes:
            size += sum(map(_added_string_bytes, layout.entries, tensors))
        if size > self._limits.max_request_bytes:
            raise TooLargeError(
                f"the inputs' shapes take {size} bytes; --max-request-bytes is {self._limits.max_request_bytes}"
            )
        return layout, tensors, size

    def pack(self, layout: Layout, tensors: list[Any]) -> bytes:
        data = b"".join(map(_pack, layout.entries, layout.sizes, tensors))
        protocol.check_string_lengths(layout, data, self._limits.max_string_bytes)
        return data


def read_outputs(request: Any) -> tuple[str, ...]:
    if len(names := request.output_filter) > MAX_INPUTS:
        raise InvalidRequestError(f"the request has {len(names)} outputs; the limit is {MAX_INPUTS}")
    if len(set(names)) < len(names):
        raise InvalidRequestError("output_filter names an output twice; name it once")
    return tuple(names)


def encode_reply(model: str, version: int, signature: str, outputs: Iterable[Tensor]) -> bytes:
    """The values go in the typed fields, since many callers read `float_val` and never `tensor_content`."""
    reply = messages.PredictResponse()
    reply.model_spec.name, reply.model_spec.signature_name = model, signature
    reply.model_spec.version.value = version
    for output in outputs:
        kind, values, tensor = messages.BY_DATATYPE[output.datatype], output.array().ravel(), reply.outputs[output.name]
        tensor.dtype = kind.name
        tensor.tensor_shape.SetInParent()
        for size in output.shape:
            tensor.tensor_shape.dim.add(size=size)
        getattr(tensor, kind.field).extend((values.view(np.uint16) if output.datatype == "FP16" else values).tolist())
    encoded: bytes = reply.SerializeToString()
    return encoded


def _entry(name: str, tensor: Any) -> Entry:
    if (kind := messages.BY_NUMBER.get(tensor.dtype)) is None:
        names = ", ".join(kind.name for kind in messages.BY_NUMBER.values())
        raise InvalidRequestError(f"input {quote(name)}: dtype {tensor.dtype} is not one of {names}")
    if tensor.tensor_shape.unknown_rank:
        raise InvalidRequestError(f"input {quote(name)}: its tensor_shape has unknown_rank; give each size")
    return Entry(name, kind.datatype, tuple([axis.size for axis in tensor.tensor_shape.dim]))


def _added_string_bytes(entry: Entry, tensor: Any) -> int:
    if entry.datatype != "BYTES":
        return 0
    count, given = math.prod(entry.shape), tensor.string_val
    return count * _LENGTH_BYTES + (max(count - len(given), 0) * len(given[-1]) if given else 0)


def _pack(entry: Entry, size: int, tensor: Any) -> bytes:
    content: bytes = tensor.tensor_content
    if content and size < 0:
        return protocol.pack_strings(_split_strings(entry, content))
    if content:
        protocol.check_size(entry, size, len(content))
        return content
    kind = messages.BY_DATATYPE[entry.datatype]
    values, count = getattr(tensor, kind.field), math.prod(entry.shape)
    if len(values) > count:
        protocol.check_count(entry, len(values))
    if not values:
        for field, _ in tensor.ListFields():
            if field.name.endswith("_val"):
                raise protocol.invalid(entry, f"{kind.name} values go in {kind.field}, not {field.name}")
        return bytes(count * _LENGTH_BYTES if size < 0 else size)  # zeros, or empty strings
    data = _pack_values(entry, values[:])
    return data if len(values) == count else data + _pack_values(entry, values[-1:]) * (count - len(values))


def _pack_values(entry: Entry, values: list[Any]) -> bytes:
    dtype = DTYPES[entry.datatype]
    if dtype.kind == "O":
        return protocol.pack_strings(values)
    if entry.datatype == "FP16":
        return protocol.pack_integers(entry._replace(datatype="UINT16"), values)
    return protocol.pack_integers(entry, values) if dtype.kind in "iu" else np.array(values, dtype).tobytes()


def _split_strings(entry: Entry, content: bytes) -> list[bytes]:
    """TensorFlow's C++ writes every string's length as a varint, and then the strings."""
    count, lengths, start, length, shift = math.prod(entry.shape), list[int](), 0, 0, 0
    while len(lengths) < count and start < len(content) and shift < _MAX_VARINT_BITS:
        length, shift = length | (content[start] & 0x7F) << shift, shift + 7
        if content[start] < 0x80:
            lengths.append(length)
            length = shift = 0
        start += 1
    if len(lengths) < count or start + sum(lengths) != len(content):
        raise protocol.invalid(entry, f"its tensor_content is not {count} strings; send them in string_val")
    return [content[start : (start := start + length)] for length in lengths]
