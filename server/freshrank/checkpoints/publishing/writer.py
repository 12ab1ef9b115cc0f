"""Adds versions to one model's folder. Each is made by the exclusive creation of its commit file."""

import logging
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from freshrank.checkpoints.errors import CheckpointError, ConflictError, MissingError
from freshrank.checkpoints.format.commit import Header, commit_name, encode_delta, encode_full
from freshrank.checkpoints.format.keybook import Ledger
from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.format.snapshot import SNAPSHOTS, VOCABULARIES, model_bytes, put_snapshot, write_model
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.publishing.difference import difference
from freshrank.checkpoints.publishing.ties import Reader, Tie, advance_ties, find_ties
from freshrank.checkpoints.publishing.vocabularies import build_ledgers
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.replay import read_rows, spans
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder, find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import Bytes
from session_group.delta import Delta, nearest
from session_group.errors import DeltaError, FreshrankError, SettingsError
from session_group.graph.export import Export
from session_group.tensors import quote

MAX_DELTA_BYTES = 2 * 2**30
_POLICY_INTERVAL = 32  # versions between two looks at whether compaction is due
_ROLLBACK_ATTEMPTS = 32
_log = logging.getLogger("freshrank.publisher")


class Published(NamedTuple):
    version: int
    kind: str


@dataclass
class Head:
    """The version that the next delta follows."""

    version: int
    content_id: str
    schema: Schema
    ties: list[Tie]


class Writer:
    """For one thread at a time. Automatic compaction runs on a thread of its own."""

    def __init__(self, location: str | Path, keep: int | None, untied: Collection[str] | bool = ()) -> None:
        if keep is not None and keep < 1:
            raise SettingsError(f"keep_versions is {keep}; it must be at least 1, or None for no compaction")
        self.folder = ModelFolder(open_store(location))
        self._keep, self._untied = keep, {untied} if isinstance(untied, str) else untied
        self._compacting: threading.Thread | None = None
        self._head: Head | None = None
        self._newest = _last(self.folder.list(missing_ok=True))  # as last written or opened
        self.parent = self._newest

    def resume(self, parent: int | None) -> int:
        listing = self.folder.list(missing_ok=True)
        if parent is None and (parent := self.folder.newest_sound(listing, listing.highest)) is None:
            raise CheckpointError(f"{self.folder.store} holds no version that can be read; publish an export")
        self._head = self._open(listing, parent)
        self._newest, self.parent = _last(listing), parent
        return parent

    def require_unchanged(self) -> Listing:
        """Raises unless the newest version is the one that this writer last wrote or opened."""
        listing = self.folder.list(missing_ok=True)
        if (newest := _last(listing)) != self._newest:
            raise ConflictError(
                f"the newest version in {self.folder.store} is {newest}, and this publisher last saw "
                f"{self._newest or 'none'}: somebody else published or rolled back; call resume() to go on from there"
            )
        return listing

    def head(self) -> tuple[Listing, Head]:
        """Raises unless the folder is as this writer left it."""
        listing, store = self.require_unchanged(), self.folder.store
        if self.parent is None:
            raise CheckpointError(f"{store} holds no version to update; publish an export first")
        if self._head is None:
            try:
                self._head = self._open(listing, self.parent)
            except DAMAGE as error:
                raise CheckpointError(f"{error}; publish a whole export, or call resume() to step round it") from error
        elif self.folder.content_id(listing, self.parent) != self._head.content_id:
            raise ConflictError(f"version {self.parent} in {store} has been replaced; call resume() to go on from it")
        return listing, self._head

    def append(self, listing: Listing, head: Head, delta: Delta) -> int:
        """Writes a delta that has passed `Schema.check`."""
        header = self._write_delta(listing, head.version, head.content_id, delta)
        head.schema.advance(delta, header.time)
        advance_ties(delta, head.ties)
        head.version, head.content_id, self._head = header.version, header.content_id, head
        self._compact_if_due(head.schema)
        return header.version

    def publish(
        self,
        export: Export,
        keys: Mapping[str, Any] | None,
        spare_rows: Mapping[str, Any],
        *,
        full: bool = False,
        same_names: bool = False,
        exclusive: bool = False,
    ) -> Published:
        """An export says everything, so unless `exclusive` it may follow a version that somebody else wrote."""
        schema = Schema(export, {})
        ties = self._ties(schema, lambda name, *span: read_rows(export.tensors[name], *span)) if keys else []
        ledgers = build_ledgers(schema, ties, keys or {}, spare_rows, time.time())
        listing = self.require_unchanged() if exclusive else self.folder.list(missing_ok=True)
        parent = self.parent if _last(listing) == self._newest else _last(listing)
        if keys is None and self._is_keyed(listing, parent):
            raise DeltaError(
                f"the model in {self.folder.store} has keyed inputs, and an export does not say which row a key has; "
                "give its keys, or keys={} (--no-keys) to serve by row number from now on"
            )
        if parent is None:
            self._refuse_repository()
        found = None if full or parent is None else self._difference(listing, parent, export, ledgers, same_names)
        if found and parent is not None:
            header = self._write_delta(listing, parent, *found, exported=True)
        else:
            header = self._write_full(listing, export, ledgers)
        self._compact_if_due(schema)
        return Published(header.version, header.kind)

    def rollback(self, target: int) -> int:
        listing = self.folder.list()
        content_id = self._open(listing, target).content_id
        # Listed again, since a trainer may be publishing faster than the target could be verified.
        for _ in range(_ROLLBACK_ATTEMPTS):
            with suppress(ConflictError):
                self.folder.chain(listing := self.folder.list(), target)
                version = self._write_delta(listing, target, content_id, Delta()).version
                self.folder.chain(self.folder.list(), version)  # raises if a compaction took the target just then
                return version
        raise ConflictError(f"other versions kept arriving in {self.folder.store}; stop the trainer and try again")

    def close(self) -> None:
        if self._compacting:
            self._compacting.join()

    def _open(self, listing: Listing, version: int) -> Head:
        try:
            return self._read_head(listing, version)
        except MissingError:  # a compaction pruned the chain while it was read
            return self._read_head(self.folder.list(), version)

    def _read_head(self, listing: Listing, version: int) -> Head:
        with self.folder.replay(listing, version) as replay:
            for name in () if isinstance(self._untied, bool) else set(self._untied).difference(replay.schema.types):
                raise SettingsError(
                    f"untied names {quote(name)}, which is no table; {nearest(name, replay.schema.types)}"
                )
            return Head(version, replay.content_id, replay.schema, self._ties(replay.schema, replay.rows))

    def _ties(self, schema: Schema, read: Reader) -> list[Tie]:
        if self._untied is True:
            return []
        types = {name: schema.types[name] for name in schema.graph.weights if name not in (self._untied or ())}
        tables = {*schema.lookups.tables, *schema.lookups.nested_tables}
        books = {table: book.name for book in schema.books.values() for table in book.tables}
        ties = find_ties(types, tables, read)
        # Tables that number their rows by different vocabularies cannot be one.
        return [tie for tie in ties if len({books.get(name) for name in tie.equal if name in tables}) == 1]

    def _is_keyed(self, listing: Listing, version: int | None) -> bool:
        bases = listing.snapshots
        if version is not None and bases:
            with suppress(CheckpointError, MissingError):
                bases = {self.folder.chain(listing, version).base_id}
        return any(listing.view.stat(f"{SNAPSHOTS}/{content_id}/{VOCABULARIES}") for content_id in bases)

    def _refuse_repository(self) -> None:
        with suppress(MissingError):
            if models := find_models(self.folder.store):
                raise SettingsError(
                    f"{self.folder.store} is a repository, and a version in it would hide its models; "
                    f"publish to one model's folder, such as {next(iter(models.values()))}"
                )

    def _difference(
        self, listing: Listing, parent: int, export: Export, ledgers: Mapping[str, Ledger], same_names: bool
    ) -> tuple[str, Delta] | None:
        try:
            with self.folder.replay(listing, parent) as old:
                delta = difference(old, export, ledgers, same_names=same_names)
        except (*DAMAGE, MissingError) as error:
            _log.warning("publishing a full version, since version %d cannot be read: %s", parent, error)
            return None
        if delta is None:
            return None
        old.schema.check(delta)
        return old.content_id, delta

    def _write_delta(
        self, listing: Listing, parent: int, parent_id: str, delta: Delta, exported: bool = False
    ) -> Header:
        header, parts = encode_delta(listing.highest + 1, parent, parent_id, time.time(), delta, exported)
        if (size := sum(map(len, parts))) > MAX_DELTA_BYTES:
            raise DeltaError(f"the delta has {size} bytes; the limit is {MAX_DELTA_BYTES}: publish a whole export")
        self._create(header, parts)
        return header

    def _write_full(self, listing: Listing, export: Export, ledgers: Mapping[str, Ledger]) -> Header:
        store, types, version = self.folder.store, export.types(), listing.highest + 1
        with compaction.staging(store) as temporary:
            folder = Path(temporary) / "snapshot"
            write_model(
                folder,
                export.model,
                types,
                lambda name: (read_rows(export.tensors[name], *span) for span in spans(types[name])),
            )
            # With the number in it, an id never names an old snapshot that a compaction is about to delete.
            content_id = put_snapshot(
                store, folder, ledgers, time.time(), lambda files: xxhash.xxh3_128_hexdigest(b"%d" % version + files)
            )
        if self.folder.list().highest >= version:  # a slow write may outlast even the pruning of that number
            raise self._taken(version)
        header = Header(version, "full", _last(listing), None, content_id, time.time())
        self._create(header, encode_full(header))
        return header

    def _create(self, header: Header, parts: list[Bytes]) -> None:
        if not self.folder.store.create(commit_name(header.version), parts):
            raise self._taken(header.version)
        self._newest = self.parent = header.version
        self._head = None

    def _taken(self, version: int) -> ConflictError:
        return ConflictError(
            f"somebody else wrote version {version} in {self.folder.store} first; nothing was published"
        )

    def _compact_if_due(self, schema: Schema) -> None:
        busy = self._compacting and self._compacting.is_alive()
        if self._keep and self._newest and not self._newest % _POLICY_INTERVAL and not busy:
            arguments = self._keep, model_bytes(schema.types)
            self._compacting = threading.Thread(target=self._compact, args=arguments, name="freshrank-compaction")
            self._compacting.start()

    def _compact(self, keep: int, size: int) -> None:
        try:
            if compaction.is_due(self.folder.list(), keep, size):
                compaction.compact(self.folder, keep)
        except (FreshrankError, OSError) as error:
            _log.warning("compaction of %s failed and will be tried again: %s", self.folder.store, error)


def _last(listing: Listing) -> int | None:
    return listing.versions[-1] if listing.versions else None
