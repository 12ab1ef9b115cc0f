"""Triton's `input` and `output`: what the file declares, and how that maps to an export's own tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from freshrank.config.triton.pbtxt import Message, messages, take_file_name, take_flag, take_numbers, take_text
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.tensors import MAX_RANK, Shape, quote


class Declared(NamedTuple):
    """Shapes are whole: they include the batch axis, if there is one."""

    datatype: str  # empty if it is left to the export
    shape: Shape | None  # likewise
    reshape: Shape | None = None  # as the export has it
    optional: bool = False
    label_file: str = ""


class Reshape(NamedTuple):
    """Free sizes, written -1, pass from one to the other in order. No bytes move."""

    wire: Shape
    export: Shape

    @property
    def keeps_size(self) -> bool:
        return self.wire.count(-1) == self.export.count(-1) and math.prod(self.wire) == math.prod(self.export)


def take_declared(config: Message, role: str, batched: bool) -> dict[str, Declared]:
    found, batch_axis = {}, (-1,) * batched
    for port in messages(config, role):
        name, dims = take_text(port, "name"), _take_shape(port, "dims")
        datatype = take_text(port, "data_type").removeprefix("TYPE_").replace("STRING", "BYTES")
        declared = Declared(datatype.replace("INVALID", ""), batch_axis + dims if dims else None)
        for inner in messages(port, "reshape"):
            reshape = Reshape(batch_axis + dims, batch_axis + _take_shape(inner, "shape"))
            if not reshape.keeps_size:
                raise ValueError(f"{role} {quote(name)}: its dims and its reshape differ in size")
            declared = declared._replace(shape=reshape.wire, reshape=reshape.export)
        if role == "input":
            found[name] = declared._replace(optional=take_flag(port, "optional"))
        else:
            found[name] = declared._replace(label_file=take_file_name(port, "label_filename"))
    return found


def with_batch_axis(declared: Mapping[str, Declared], ports: Sequence[Port]) -> dict[str, Declared]:
    """For a file that leaves `max_batch_size` to the export. Dims that already begin with that axis are kept."""
    ranks, found = {port.name: len(port.shape or ()) for port in ports}, dict(declared)
    for name, one in declared.items():
        inner = one.shape if one.reshape is None else one.reshape
        if one.shape and inner is not None and (inner[:1], len(inner)) != ((-1,), ranks.get(name)):
            found[name] = one._replace(shape=(-1, *one.shape), reshape=(-1, *inner))
    return found


def find_reshapes(
    role: str, declared: Mapping[str, Declared], ports: Sequence[Port], batched: bool
) -> dict[str, Reshape]:
    """For each tensor that callers see in a shape of Triton's. Raises where the file contradicts the export."""
    if not declared:  # Triton completes the file, and cannot give a tensor empty dims
        return {port.name: Reshape((-1, 1), (-1,)) for port in ports if batched and port.shape == (-1,)}
    by_name, reshapes = {port.name: port for port in ports}, {}
    for name, (datatype, shape, reshape, *_) in declared.items():
        where = f"config.pbtxt: {role} {quote(name)}"
        if (port := by_name.get(name)) is None:
            raise SettingsError(f"{where} is not in the export; {nearest(name, by_name)}")
        if datatype not in ("", port.datatype):
            raise SettingsError(f"{where} is {datatype} there and {port.datatype} in the export; correct data_type")
        if shape is None:
            continue
        if (inner := _as_in_export(shape if reshape is None else reshape, port.shape)) is None:
            raise SettingsError(
                f"{where} has shape {list(shape if reshape is None else reshape)} there, going by max_batch_size, "
                f"and {list(port.shape or ())} in the export; correct its dims, or add a reshape"
            )
        reshapes[name] = Reshape(shape, inner)
    return reshapes


def moved(shape: Shape, source: Shape, target: Shape) -> Shape:
    """A shape that does not fit `source` is left as it is."""
    if len(shape) != len(source) or any(want not in (-1, size) for size, want in zip(shape, source, strict=True)):
        return shape
    free = iter([size for size, want in zip(shape, source, strict=True) if want == -1])
    return tuple(next(free) if size == -1 else size for size in target)


def _as_in_export(shape: Shape, exported: Shape | None) -> Shape | None:
    """`shape` with the export's axes of size 1 in place of its own, or None if they differ by more than those."""
    if exported is None or agree(shape, exported):
        return shape
    if not agree(sizes := _without_ones(shape), _without_ones(exported)):
        return None
    rest = iter(sizes)
    return tuple(1 if size == 1 else next(rest) for size in exported)


def agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _take_shape(message: Message, field: str) -> Shape:
    if len(sizes := take_numbers(message, field, -1)) >= MAX_RANK:
        raise ValueError(f"a shape has {len(sizes)} axes; the limit is {MAX_RANK - 1}")
    return tuple(sizes)
