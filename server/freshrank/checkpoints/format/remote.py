"""The files that say what a remote store holds of a model, in `remote/NAMESPACE/` inside its folder.

They are here and not in the store, which may lose writes: that keeps a namespace's bases on one line of history.
"""

import re
from typing import Annotated, Literal

import msgspec

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format import container
from freshrank.checkpoints.format.commit import ContentId, Time
from freshrank.checkpoints.storage.store import Store, View
from session_group.tensors import Shape

REMOTE = "remote"
_NAMESPACE, _RECORD = re.compile(r"[0-9a-f]{12}"), re.compile(r"([1-9][0-9]{0,17})\.json")
_MAX_RECORD_BYTES = 2**26
_ATTEMPTS = 8


class Point(msgspec.Struct, frozen=True):
    """A version, with the rows of each table and the keys of each vocabulary that it has, in the record's order."""

    version: int
    content_id: ContentId
    sizes: tuple[int, ...] = ()


class RemoteTable(msgspec.Struct, frozen=True):
    datatype: str
    row_shape: Shape
    largest: float  # no value that it has held since it was filled has a greater magnitude
    bad_values: int  # that were NaN, infinite or huge then


class RemoteVocabulary(msgspec.Struct, frozen=True):
    inputs: tuple[str, ...]
    kind: Literal["int64", "string"]
    tables: tuple[str, ...]
    buckets: Annotated[int, msgspec.Meta(gt=0)]
    sample: tuple[int | str, ...]  # a few keys, for sample requests


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The state of one namespace. Each change is a new file with the next number, and the highest counts."""

    freshrank_format: int = container.FORMAT
    namespace: str
    number: int = 1
    time: Time
    store: str  # its address as `freshrank sync` was given it, without a password
    partitions: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]  # the hash tag of each
    target: Point  # what is being written, or else the base
    bases: tuple[Point, ...] = ()  # the last few, oldest first; none until it is filled
    dense: int = 0  # the version in the name of the file that has all but the tables, as of the base
    tables: dict[str, RemoteTable] = {}
    vocabularies: dict[str, RemoteVocabulary] = {}
    crowded: bool = False  # a bucket of keys has grown large, so it is to be replaced
    retired: bool = False

    @property
    def oldest_needed(self) -> int:
        return self.bases[-1].version if self.bases else self.target.version


def record_folder(store: Store, namespace: str) -> Store:
    return store.child(f"{REMOTE}/{namespace}")


def record_name(number: int) -> str:
    return f"{number}.json"


def dense_name(version: int) -> str:
    return f"dense-{version}.safetensors"


def newest_number(names: list[str]) -> int:
    """Of the records among a namespace's files, or 0."""
    return max((int(name[1]) for name in map(_RECORD.fullmatch, names) if name), default=0)


def read_records(store: Store, view: View, known: dict[str, Record] | None = None) -> dict[str, Record]:
    """By namespace. Those in `known` are not read again unless they have changed."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return _read_newest(store, view, known or {})
        except MissingError:
            view = store.view()  # a record was replaced meanwhile
    return _read_newest(store, view, known or {})


def _read_newest(store: Store, view: View, known: dict[str, Record]) -> dict[str, Record]:
    records = {}
    for namespace in filter(_NAMESPACE.fullmatch, view.names(REMOTE)):
        last, number = known.get(namespace), newest_number(view.names(f"{REMOTE}/{namespace}"))
        if last and last.number >= number:  # a local listing may catch a record that is being replaced, and show none
            records[namespace] = last
        elif number:
            records[namespace] = _read_record(store, namespace, number)
    return records


def _read_record(store: Store, namespace: str, number: int) -> Record:
    name = f"{REMOTE}/{namespace}/{record_name(number)}"
    try:
        record = msgspec.json.decode(store.read(name, _MAX_RECORD_BYTES), type=Record)
    except (RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{store}/{name} is damaged: {error}; delete its folder and sync again") from error
    container.check_format(record.freshrank_format, f"{store}/{name}")
    if (record.namespace, record.number) != (namespace, number):
        raise CheckpointError(f"{store}/{name} is a copy of another record; delete it")
    return record
