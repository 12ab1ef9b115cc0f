"""Checks a request against a model's inputs. The work is done once for each layout and then cached."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from session_group.delta import nearest
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.execution.string_keys import KeyHasher
from session_group.plan import Axis, Length, Port
from session_group.request import Request
from session_group.tensors import DTYPES, MAX_ELEMENTS, Array, Entry, Layout, Shape, quote, unpack

MAX_BROADCAST_BYTES = 2**30
MAX_EMPTY_EXTENT = 2**20  # an empty input costs nothing to send, but what is computed from it need not be empty
_CACHED_KEY_BYTES = 2**23


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Binding:
    """How one layout feeds the model. Per-input members are in the model's order.

    A model that cannot be batched sees each request as one row, which holds the whole of each input.
    """

    layout: Layout
    shapes: tuple[Shape, ...]
    rows: int
    row_shapes: tuple[Shape, ...]  # requests can share a batch when these are equal
    row_bytes: Array
    all_row_bytes: int
    recipe: bytes  # for the `assemble` kernel
    size: int
    converts: bool  # the bytes as sent will not do
    hasher: KeyHasher | None  # if there are string keys. The rest then describes the bytes that it gives
    has_empty_input: bool
    padded: bool = False  # by a `LengthPadder`, as its pieces will be. `layout` and `shapes` stay as they were sent


class Signature:
    def __init__(
        self,
        inputs: Sequence[Port],
        keyed: Mapping[str, str],
        *,
        batchable: bool,
        max_rows: int = MAX_ELEMENTS,
        unread: Collection[str] = (),
        aligned: Sequence[Sequence[str]] = (),
        lengths: Sequence[Length] = (),
        non_empty: Sequence[Axis] = (),
    ) -> None:
        """`keyed` gives the kind of key for each input that takes keys in place of row numbers.

        `unread` inputs are checked and then left out of the batch, so they may have any number of rows.
        `aligned`, `lengths` and `non_empty` are the plan's.
        """
        wire_types = {name: "BYTES" if kind == "string" else "INT64" for name, kind in keyed.items()}
        self.inputs = tuple(Port(p.name, wire_types.get(p.name, p.datatype), p.shape) for p in inputs)
        # Keys travel as int64 codes, and other strings beside the packed bytes.
        self._hashed = {name for name, kind in keyed.items() if kind == "string"} & {port.name for port in inputs}
        self._coded = tuple(Port(p.name, "INT64", p.shape) if p.name in keyed else p for p in inputs)
        self._batchable, self._max_rows, self._unread = batchable, max_rows, unread
        self._packed = [DTYPES[port.datatype] for port in self._coded]
        self._aligned, self._lengths, self._non_empty = aligned, lengths, non_empty
        self._bindings: dict[bytes, Binding] = {}
        self._cached_bytes = 0
        self.aliases: Mapping[str, str] = {}  # what the caller calls an input that was made from another

    def bind(self, request: Request) -> None:
        """Makes a request ready for a batch, or raises naming the input that is wrong."""
        binding = self._bindings.get(request.layout_key) or self._remember(Layout.from_key(request.layout_key))
        if binding.converts:
            self._repack(request, self._arrays(binding, request.data))
        elif binding.hasher:
            request.packed = binding.hasher.hash(bytes(request.data))
        elif len(request.data) != binding.size:
            raise InvalidRequestError(f"the inputs' shapes need {binding.size} bytes, not {len(request.data)}")
        else:
            request.packed = request.data  # another model's signature may have bound it before
        request.binding = binding

    def check_layout(self, layout_key: bytes) -> None:
        """Raises as `bind` would for these names, types and shapes."""
        self._work_out(Layout.from_key(layout_key))

    def bind_arrays(self, request: Request, arrays: Mapping[str, Array]) -> None:
        """As `bind`, for inputs that are already in the model's order and types."""
        entries = [(port.name, port.datatype, arrays[port.name].shape) for port in self.inputs]
        key = msgspec.msgpack.encode(entries)
        request.binding = self._bindings.get(key) or self._remember(Layout.from_key(key))
        self._repack(request, arrays)

    def arrays(self, layout: Layout | bytes, data: bytes) -> dict[str, Array]:
        """A request's inputs, in the model's order, shapes and types. String keys become their codes."""
        key = layout if isinstance(layout, bytes) else layout.key
        return self._arrays(self._bindings.get(key) or self._remember(Layout.from_key(key)), data)

    def _arrays(self, binding: Binding, data: bytes) -> dict[str, Array]:
        data = bytes(data)  # it may be a view
        given = unpack(binding.layout, binding.hasher.hash(data) if binding.hasher else data)
        return {
            port.name: convert(port, given[port.name]).reshape(shape)
            for port, shape in zip(self._coded, binding.shapes, strict=True)
        }

    def _repack(self, request: Request, arrays: Mapping[str, Array]) -> None:
        arrays = broadcast(arrays, self._aligned) if self._aligned else arrays
        request.strings = {name: array for name, array in arrays.items() if array.dtype == object}
        request.packed = b"".join([array.tobytes() for array in arrays.values() if array.dtype != object])

    def _remember(self, layout: Layout) -> Binding:
        binding = self._work_out(layout)
        self._cached_bytes += len(layout.key) + 256
        if self._cached_bytes > _CACHED_KEY_BYTES:
            self._bindings, self._cached_bytes = {}, 0
        self._bindings[layout.key] = binding
        return binding

    def _work_out(self, layout: Layout) -> Binding:
        entries = self._entries(layout)
        shapes = tuple(_fit(port, entries[port.name]) for port in self.inputs)
        for port, shape in zip(self.inputs, shapes, strict=True):
            if 0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
                raise TooLargeError(
                    f"input {quote(port.name)} is empty, with shape {list(shape)}; "
                    f"the product of its other sizes may be at most {MAX_EMPTY_EXTENT}"
                )
        sent = {port.name: shape for port, shape in zip(self.inputs, shapes, strict=True)}
        self._check_lengths(sent)
        whole = sent if self._batchable else self._broadcast_shapes(sent)
        taken = tuple((1, 0) if name in self._unread else shape for name, shape in whole.items())
        rows = self._count_rows(taken) if self._batchable else 1
        row_shapes = tuple(shape[1:] for shape in taken) if self._batchable else taken
        counts = [shape[0] if self._batchable else 1 for shape in taken]
        row_bytes = [
            0 if dtype.kind == "O" else math.prod(shape) * dtype.itemsize
            for shape, dtype in zip(row_shapes, self._packed, strict=True)
        ]
        if (total := max(rows, 1) * sum(row_bytes)) > MAX_BROADCAST_BYTES:
            raise TooLargeError(f"the inputs make {total} bytes once broadcast; the limit is {MAX_BROADCAST_BYTES}")

        hasher = KeyHasher(layout, self._hashed) if self._hashed else None
        unhashed = [port for port in self.inputs if port.name not in self._hashed]
        converts = any(entries[p.name].datatype != p.datatype or p.datatype in ("BYTES", "BOOL") for p in unhashed)
        converts = converts or whole != sent
        sizes = {
            port.name: 0 if dtype.kind == "O" else math.prod(shape) * dtype.itemsize
            for port, shape, dtype in zip(self.inputs, whole.values(), self._packed, strict=True)
        }
        offsets, size = {}, 0
        for name in sizes if converts else entries:
            offsets[name], size = size, size + sizes[name]
        places = [number for p, count in zip(self.inputs, counts, strict=True) for number in (offsets[p.name], count)]
        recipe = np.array([size, rows, *places], np.int64).tobytes()
        coded, widths = hasher.layout if hasher else layout, np.array(row_bytes, np.int64)
        empty = any(0 in shape for name, shape in sent.items() if name not in self._unread)
        return Binding(coded, shapes, rows, row_shapes, widths, sum(row_bytes), recipe, size, converts, hasher, empty)

    def _entries(self, layout: Layout) -> dict[str, Entry]:
        known, entries = dict.fromkeys(port.name for port in self.inputs), {}
        for entry in layout.entries:
            if entry.name not in known:
                raise InvalidRequestError(f"the model has no input {quote(entry.name)}; {nearest(entry.name, known)}")
            if entry.name in entries:
                raise InvalidRequestError(f"input {quote(entry.name)} is given more than once")
            entries[entry.name] = entry
        if missing := [name for name in known if name not in entries]:
            others = f" (and {len(missing) - 8} more)" * (len(missing) > 8)
            raise InvalidRequestError(f"the request lacks input {', '.join(map(quote, missing[:8]))}{others}")
        return entries

    def _check_lengths(self, shapes: Mapping[str, Shape]) -> None:
        for name, axis in self._non_empty:
            if not shapes[name][axis]:
                raise InvalidRequestError(
                    f"input {quote(name)} has shape {list(shapes[name])}, "
                    f"but the model's EmbeddingBag needs at least 1 on axis {axis}; pad the list"
                )
        for length in self._lengths:
            (name, axis), other = length.axis, length.equals
            wanted = other if isinstance(other, int) else shapes[other.input][other.number]
            if shapes[name][axis] != wanted:
                like = "" if isinstance(other, int) else f", as on axis {other.number} of input {quote(other.input)}"
                raise InvalidRequestError(
                    f"input {quote(name)} has shape {list(shapes[name])}, "
                    f"but the model needs {wanted} on axis {axis}{like}"
                )

    def _broadcast_shapes(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """For a model that runs alone. Where no inputs are aligned, any free first axis may count the rows."""
        free = (port.name for port in self.inputs if (port.shape or ())[:1] == (-1,) and port.name not in self._unread)
        for name in [name for group in self._aligned for name in group] or free:
            self._check_rows(self.aliases.get(name, name), shapes[name][0])
        return shapes | {name: (rows, *shapes[name][1:]) for name, rows in _repeats(shapes, self._aligned).items()}

    def _check_rows(self, name: str, rows: int) -> None:
        if rows > self._max_rows:
            raise TooLargeError(f"input {quote(name)} has {rows} rows; max_request_rows is {self._max_rows}")

    def _count_rows(self, shapes: Sequence[Shape]) -> int:
        rows, longest = 1, ""
        for port, shape in zip(self.inputs, shapes, strict=True):
            name = self.aliases.get(port.name, port.name)
            if rows == 1:
                rows, longest = shape[0], name
            elif shape[0] not in (1, rows):
                raise InvalidRequestError(
                    f"input {quote(name)} has {shape[0]} rows and input {quote(longest)} has {rows}; "
                    "give each input one row, or one for each candidate"
                )
        self._check_rows(longest, rows)
        return rows


def broadcast(arrays: Mapping[str, Array], aligned: Sequence[Sequence[str]]) -> dict[str, Array]:
    """Repeats each input that has one row, to as many as the inputs that are aligned with it have."""
    repeats = _repeats({name: array.shape for name, array in arrays.items()}, aligned)
    return {name: np.repeat(array, repeats[name], 0) if name in repeats else array for name, array in arrays.items()}


def _repeats(shapes: Mapping[str, Shape], aligned: Sequence[Sequence[str]]) -> dict[str, int]:
    repeats = {}
    for group in aligned:
        if len(counts := {shapes[name][0] for name in group} - {1}) == 1:  # with more, the model decides
            repeats.update({name: min(counts) for name in group if shapes[name][0] == 1})
    return repeats


def _fit(port: Port, entry: Entry) -> Shape:
    """The shape as the model takes it. [N] and [N, 1] stand for each other, and a scalar for [1]."""
    if (entry.datatype == "BYTES") != (port.datatype == "BYTES"):
        raise InvalidRequestError(f"input {quote(port.name)} is {entry.datatype}, but the model takes {port.datatype}")
    shape, wanted = entry.shape, port.shape
    if wanted is None:
        return shape
    while len(shape) > len(wanted) and shape[-1] == 1:
        shape = shape[:-1]
    if wanted and not shape:
        shape = (1,)
    if len(shape) < len(wanted) and all(size == 1 for size in wanted[len(shape) :]):
        shape += wanted[len(shape) :]
    if len(shape) != len(wanted) or any(need not in (-1, size) for size, need in zip(shape, wanted, strict=True)):
        raise InvalidRequestError(
            f"input {quote(port.name)} has shape {list(entry.shape)}, but the model takes {list(wanted)}"
        )
    return shape


def convert(port: Port, array: Array) -> Array:
    """Floats may be rounded to a narrower float. Every other conversion must be exact."""
    dtype = DTYPES[port.datatype]
    if dtype.kind == "O":
        try:
            return np.array([item.decode() for item in array.ravel().tolist()], object)
        except UnicodeDecodeError:
            raise InvalidRequestError(f"input {quote(port.name)} holds a string that is not UTF-8") from None
    if array.dtype.kind == "b":
        array = array.view(np.uint8) != 0
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.dtype.kind == dtype.kind == "f":
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = (converted.astype(array.dtype) != array) | (converted != array)
            if array.dtype.kind == "f":  # beyond this a float has probably been rounded already
                lost |= np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)
    if lost.any():
        raise InvalidRequestError(f"input {quote(port.name)}: {array[lost].flat[0]} is not exactly a {port.datatype}")
    return converted
