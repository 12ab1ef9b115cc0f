"""A commit file: one version, its parent, and what changed."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import xxhash

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.format import container
from freshrank.checkpoints.storage.store import Bytes
from session_group.delta import Delta, Keys, Rows
from session_group.tensors import Array, quote

ContentId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Progress(msgspec.Struct, frozen=True):
    """How far `freshrank ingest` has come. Both maps give, for each partition, the offset of the next message."""

    topic: str
    topic_id: str
    generation: _Count  # rises when the offsets are reset, which voids those in the model's other histories
    offsets: dict[_Count, _Count]  # this history is done with all before these
    resume: dict[_Count, _Count]  # and so are the model and all of its feature sets


class Header(msgspec.Struct, frozen=True):
    """A full version's parent is only the version that it followed: it needs nothing from it."""

    version: _Count
    kind: Literal["full", "delta"]
    parent: _Count | None
    parent_id: ContentId | None
    content_id: ContentId
    time: Time
    row_count: _Count = 0
    sizes: dict[str, _Count] = {}  # of each table that has rows here, afterwards
    exported: bool = False  # the result is a whole export that was published, whatever the parent held
    reason: str = ""  # why a full version is not a delta
    ingest: Progress | None = None


@dataclass(frozen=True)
class Commit:
    version: int
    kind: Literal["full", "delta"]
    parent: int | None
    parent_id: str | None
    content_id: str
    time: float
    delta: Delta


_FIELDS = msgspec.json.Decoder(Header)


def commit_name(version: int) -> str:
    return f"{version}.safetensors"


def encode_delta(
    version: int,
    parent: int,
    parent_id: str,
    time: float,
    delta: Delta,
    exported: bool = False,
    ingest: Progress | None = None,
) -> tuple[Header, list[Bytes]]:
    """An empty delta has its parent's content, and so its content id."""
    tensors: dict[str, Array] = {f"weights/{name}": values for name, values in delta.weights.items()}
    for name, rows in delta.rows.items():
        tensors[f"ids/{name}"], tensors[f"rows/{name}"] = rows.ids, rows.values
    for name, keys in delta.keys.items():
        tensors |= container.pack_keys("added", name, keys.added) | container.pack_keys("removed", name, keys.removed)
        tensors[f"added_rows/{name}"] = keys.rows
    payload = container.lay_out(tensors)
    sizes = {name: int(delta.rows[name].size) for name in sorted(delta.rows)}
    identity = b"".join([parent_id.encode(), msgspec.json.encode(sizes), payload.entries, payload.checksum.encode()])
    content_id = xxhash.xxh3_128_hexdigest(identity) if tensors else parent_id
    row_count = sum(rows.ids.size for rows in delta.rows.values())
    header = Header(version, "delta", parent, parent_id, content_id, time, row_count, sizes, exported, ingest=ingest)
    return header, container.seal(header, payload)


def encode_full(header: Header) -> list[Bytes]:
    return container.seal(header, container.lay_out({}))


def decode_header(data: bytes, version: int, where: str) -> Header:
    return _fields(container.read_head(data, where), version, where)


def decode_commit(data: bytes, version: int, where: str) -> Commit:
    head = container.read_head(data, where)
    header = _fields(head, version, where)
    try:
        delta = _delta(header, container.read_tensors(data, head, where))
    except ValueError as error:
        raise CheckpointError(f"{where} is malformed: {error}") from error
    return Commit(version, header.kind, header.parent, header.parent_id, header.content_id, header.time, delta)


def _fields(head: container.Head, version: int, where: str) -> Header:
    try:
        header = _FIELDS.decode(head.fields)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{where} has a malformed header: {error}") from error
    if header.version != version:
        raise CheckpointError(f"{where} is a copy of version {header.version}; a commit cannot be renumbered")
    if header.parent is not None and header.parent >= version:
        raise CheckpointError(f"{where} names version {header.parent} as its parent, which is not an earlier one")
    if header.kind == "delta" and (header.parent is None or header.parent_id is None):
        raise CheckpointError(f"{where} is a delta with no parent")
    if head.entries and (header.kind == "full" or header.content_id == header.parent_id):
        raise CheckpointError(f"{where} holds tensors, though its header says that it changes nothing")
    return header


def _delta(header: Header, tensors: dict[str, Array]) -> Delta:
    rows, weights, keys = {}, {}, {}
    for name, size in header.sizes.items():
        if (values := tensors.pop(f"rows/{name}", None)) is None:
            raise ValueError(f"table {quote(name)} has no rows")
        rows[name] = Rows(container.take_vector(tensors, f"ids/{name}"), values, size)
    for role, _, name in [key.partition("/") for key in tensors]:
        if role == "weights" and f"weights/{name}" in tensors:
            weights[name] = tensors.pop(f"weights/{name}")
        elif role == "added":
            added, removed = (container.take_keys(tensors, part, name) for part in ("added", "removed"))
            keys[name] = Keys(added, container.take_vector(tensors, f"added_rows/{name}"), removed)
    if tensors:
        raise ValueError(f"tensor {quote(next(iter(tensors)))} has no meaning in format {container.FORMAT}")
    return Delta(rows, weights, keys)
