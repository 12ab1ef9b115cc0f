"""The form of a message's value: JSON, or MessagePack with the same fields."""

import codecs
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from session_group.errors import DeltaError
from session_group.tensors import MAX_RANK, Array

PART_HEADER = "freshrank-part"  # a message with this header counts only where a step's end names it
MAX_STEP_BYTES = 2**30

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Place: TypeAlias = tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], _Count]  # a partition and an offset
_Scalar: TypeAlias = bool | int | float | str | None
_Cell: TypeAlias = _Scalar | list[_Scalar | list[_Scalar | list[_Scalar]]]
_Type: TypeAlias = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"
]
_MESSAGEPACK_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}  # the first byte of one, which no JSON text starts with


class _Form(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Packed(_Form):
    """An array as little-endian bytes in row-major order. JSON holds them as base64."""

    dtype: _Type
    shape: Annotated[list[_Count], msgspec.Meta(max_length=MAX_RANK)]
    data: bytes


Keys: TypeAlias = list[int | str] | Packed
Values: TypeAlias = list[Any] | int | float | Packed


class TableRows(_Form):
    ids: Keys
    values: Values


class Features(_Form):
    key: str
    keys: Keys = []
    columns: dict[str, list[_Cell] | Packed] = {}
    removed: Keys = []


class Update(_Form):
    rows: dict[str, TableRows] = {}
    removed: dict[str, Keys] = {}
    weights: dict[str, Values] = {}
    features: Features | None = None
    step_end: list[list[Place]] | None = None  # for each update of the step, the parts that make it up

    def __post_init__(self) -> None:
        kinds = [bool(self.rows or self.removed or self.weights), self.features is not None, self.step_end is not None]
        if sum(kinds) > 1:
            raise ValueError("a message changes the model, or has `features`, or has `step_end`, and not two of those")


_JSON, _MESSAGEPACK = msgspec.json.Decoder(Update), msgspec.msgpack.Decoder(Update)


def encode(update: Update) -> bytes:
    return msgspec.msgpack.encode(update)


def decode(value: bytes) -> Update:
    if not value:
        raise DeltaError("it is empty")
    try:
        if value[0] in _MESSAGEPACK_MAPS:
            return _MESSAGEPACK.decode(value)
        return _JSON.decode(value.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DeltaError(f"it is not an update in JSON or MessagePack: {error!s:.300}") from error


def pack(array: Array) -> Packed:
    name: Any = array.dtype.name
    return Packed(name, list(array.shape), array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def unpack(given: Any) -> Any:
    """A packed array as a NumPy one, and anything else as it is."""
    if not isinstance(given, Packed):
        return given
    try:
        if 0 in given.shape[1:]:  # or a few bytes could stand for any number of rows
            raise ValueError("only the first axis may be empty")
        return np.frombuffer(given.data, np.dtype(given.dtype).newbyteorder("<")).reshape(given.shape)
    except ValueError as error:
        raise DeltaError(f"{len(given.data)} bytes are not {given.dtype} of shape {given.shape}: {error}") from error
