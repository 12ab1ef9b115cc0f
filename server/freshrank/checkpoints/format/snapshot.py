"""A whole model in a folder: the export, its vocabularies, and a manifest with their checksums."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import numpy as np
import onnx
import xxhash

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.format import container
from freshrank.checkpoints.format.commit import ContentId, Time
from freshrank.checkpoints.format.keybook import Ledger
from freshrank.checkpoints.storage.local import LocalStore, file_errors
from freshrank.checkpoints.storage.store import Bytes, Store, require_space
from session_group.delta import TensorType, Vocabulary
from session_group.graph.export import Export, read_export, write_export
from session_group.tensors import Array, quote

if TYPE_CHECKING:
    from session_group.tables.remote.version import RemoteVersion

SNAPSHOTS = "snapshots"
MANIFEST = "manifest.json"
MODEL = "model.onnx"
VOCABULARIES = "vocabularies.safetensors"
_MAX_MANIFEST_BYTES = 2**20


@dataclass(frozen=True)
class Base:
    """A whole version on the local disk. Its export has been read, but the weights stay in their files."""

    export: Export
    content_id: str
    time: float
    ledgers: dict[str, Ledger]
    remote: "RemoteVersion | None" = None  # if it has no files, and its tables and keys are in a remote store

    @property
    def path(self) -> Path:
        return self.export.files[0]

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        return {name: ledger.vocabulary for name, ledger in self.ledgers.items()}


class File(msgspec.Struct, frozen=True):
    bytes: Annotated[int, msgspec.Meta(ge=0)]
    checksum: str


class Manifest(msgspec.Struct, frozen=True):
    freshrank_format: int
    content_id: ContentId
    time: Time
    files: dict[Literal["model.onnx", "model.onnx.data", "vocabularies.safetensors"], File]


class _Format(msgspec.Struct):
    freshrank_format: int


class _Described(msgspec.Struct):
    inputs: tuple[str, ...]
    kind: Literal["int64", "string"]


class _Fields(msgspec.Struct):
    vocabularies: dict[str, _Described]


def export_id(export: Export) -> str:
    """The content id of a plain export: a hash of the model file and its external data."""
    checksums = (measure(LocalStore(file.parent).blocks(file.name)).checksum for file in export.files)
    return xxhash.xxh3_128_hexdigest("".join(checksums).encode())


def measure(blocks: Iterable[Bytes]) -> File:
    size, digest = 0, xxhash.xxh3_128()
    for block in blocks:
        size += len(block)
        digest.update(block)
    return File(size, digest.hexdigest())


def model_bytes(types: Mapping[str, TensorType]) -> int:
    return sum(int(np.prod(shape, dtype=object)) * dtype.itemsize for dtype, shape in types.values())


def write_model(
    folder: Path, model: onnx.ModelProto, types: Mapping[str, TensorType], blocks: Callable[[str], Iterator[Array]]
) -> Path:
    with file_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        require_space(folder, model_bytes(types) + model.ByteSize(), "writing the model")
        write_export(folder / MODEL, model, types, blocks)
    return folder / MODEL


def put_snapshot(
    store: Store, folder: Path, ledgers: Mapping[str, Ledger], time: float, identify: Callable[[bytes], str]
) -> str:
    """Completes a folder that `write_model` began and moves it into the store.

    `identify` makes the content id, which is returned, from a description of the files.
    """
    local = LocalStore(folder)
    if ledgers:
        local.create(VOCABULARIES, _encode_ledgers(ledgers))
    files = {name: measure(local.blocks(name)) for name in sorted(local.view().names())}
    content_id = identify(msgspec.json.encode(files))
    manifest = {"freshrank_format": container.FORMAT, "content_id": content_id, "time": time, "files": files}
    local.create(MANIFEST, [msgspec.json.format(msgspec.json.encode(manifest)), b"\n"])
    store.put_folder(f"{SNAPSHOTS}/{content_id}", folder, MANIFEST)
    return content_id


def read_manifest(store: Store, content_id: str) -> Manifest:
    data, where = store.read(MANIFEST, _MAX_MANIFEST_BYTES), f"{store}/{MANIFEST}"
    try:
        container.check_format(msgspec.json.decode(data, type=_Format).freshrank_format, where)
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{where} is damaged or incomplete: {error}") from error
    if manifest.content_id != content_id or MODEL not in manifest.files:
        raise CheckpointError(f"{where} does not describe snapshot {content_id}")
    return manifest


def verified_base(folder: Path, manifest: Manifest, where: str) -> Base:
    local = LocalStore(folder)
    for name in {f"{MODEL}.data", VOCABULARIES}.intersection(local.view().names()).difference(manifest.files):
        raise CheckpointError(f"{where}/{name} is not in the snapshot's manifest")
    for name, wanted in manifest.files.items():
        found = local.view().stat(name)
        if found is None or found.size != wanted.bytes:
            size = found.size if found else 0
            raise CheckpointError(f"{where}/{name} is missing or incomplete: it has {size} of {wanted.bytes} bytes")
        if measure(local.blocks(name)) != wanted:
            raise CheckpointError(f"{where}/{name} is damaged or incomplete: its checksum does not match")
    ledgers = {}
    if VOCABULARIES in manifest.files:
        ledgers = _decode_ledgers(local.read(VOCABULARIES), f"{where}/{VOCABULARIES}")
    return Base(read_export(folder / MODEL), manifest.content_id, manifest.time, ledgers)


def read_key_kinds(store: Store) -> dict[str, str]:
    """The kind of key of each keyed input of a snapshot. Only the header of its vocabularies is read."""
    where = f"{store}/{VOCABULARIES}"
    head = container.read_head(store.read(VOCABULARIES, container.head_bytes(store.read(VOCABULARIES, 8))), where)
    try:
        described = msgspec.json.decode(head.fields, type=_Fields).vocabularies.values()
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{where} is malformed: {error}") from error
    return {name: vocabulary.kind for vocabulary in described for name in vocabulary.inputs}


def _encode_ledgers(ledgers: Mapping[str, Ledger]) -> list[Bytes]:
    tensors: dict[str, Array] = {}
    described = {}
    for name, ledger in ledgers.items():
        vocabulary = ledger.vocabulary
        described[name] = _Described(vocabulary.inputs, vocabulary.kind)
        tensors |= container.pack_keys("keys", name, vocabulary.keys)
        tensors |= {f"rows/{name}": vocabulary.rows, f"updated/{name}": ledger.updated, f"free/{name}": ledger.free}
    return container.seal(_Fields(described), container.lay_out(tensors))


def _decode_ledgers(data: bytes, where: str) -> dict[str, Ledger]:
    head = container.read_head(data, where)
    tensors, ledgers = container.read_tensors(data, head, where), {}
    try:
        for name, described in msgspec.json.decode(head.fields, type=_Fields).vocabularies.items():
            keys, rows = container.take_keys(tensors, "keys", name), container.take_vector(tensors, f"rows/{name}")
            updated = container.take_vector(tensors, f"updated/{name}", np.float64)
            if not len(keys) == len(rows) == len(updated) or (keys.dtype == object) != (described.kind == "string"):
                raise ValueError(f"the keys of {quote(name)} do not fit their rows or their kind")
            vocabulary = Vocabulary(described.inputs, described.kind, keys, rows)
            ledgers[name] = Ledger(vocabulary, updated, container.take_vector(tensors, f"free/{name}"))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{where} is malformed: {error}") from error
    return ledgers
