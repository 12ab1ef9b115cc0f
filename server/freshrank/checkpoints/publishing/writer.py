"""Adds versions to one model's folder. Each is made by the exclusive creation of its commit file."""

import logging
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from freshrank.checkpoints.errors import CheckpointError, ConflictError, MissingError
from freshrank.checkpoints.format.commit import Header, Progress, commit_name, encode_delta, encode_full
from freshrank.checkpoints.format.keybook import Ledger
from freshrank.checkpoints.format.schema import Schema
from freshrank.checkpoints.format.snapshot import SNAPSHOTS, VOCABULARIES, put_snapshot, write_model
from freshrank.checkpoints.publishing import compaction, hold
from freshrank.checkpoints.publishing.auto_compaction import AutoCompaction
from freshrank.checkpoints.publishing.difference import difference
from freshrank.checkpoints.publishing.matching import NoDeltaError
from freshrank.checkpoints.publishing.ties import Reader, Tie, advance_ties, find_ties, reach_copies
from freshrank.checkpoints.publishing.vocabularies import build_ledgers
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.pruning import Prunable, PrunedError
from freshrank.checkpoints.reading.replay import read_rows, spans
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder, find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import Bytes
from session_group.delta import Delta, nearest
from session_group.errors import DeltaError, SettingsError
from session_group.graph.export import Export
from session_group.tensors import quote

MAX_DELTA_BYTES = 2 * 2**30
_ROLLBACK_ATTEMPTS = 32
_log = logging.getLogger("freshrank.publisher")


class Published(NamedTuple):
    version: int
    kind: str
    reason: str = ""  # why it is full, if a delta was tried


@dataclass
class Head:
    """The version that the next delta follows."""

    version: int
    content_id: str
    schema: Schema
    ties: list[Tie]

    def checked(self, delta: Delta) -> Delta:
        """Raises unless the delta fits, and extends it to the copies of the tables that it changes."""
        self.schema.check(delta)
        if self.ties:
            self.schema.check(delta := reach_copies(delta, self.ties, self.schema.types))
        return delta


class Writer:
    """For one thread at a time. Automatic compaction runs on a thread of its own."""

    def __init__(
        self, location: str | Path, keep: int | None, untied: Collection[str] | bool = (), guards: bool = True
    ) -> None:
        self.folder = ModelFolder(open_store(location))
        self._compaction = AutoCompaction(self.folder, keep, guards)
        self._untied = {untied} if isinstance(untied, str) else untied
        self._head: Head | None = None
        self._written: int | None = None
        self._newest = _last(self.folder.list(missing_ok=True))  # as last written or opened
        self.parent = self._newest
        self.progress: Progress | None = None  # what commits record, in place of that of the commit before them

    def follow(self, listing: Listing) -> None:
        """Goes on from the newest version of `listing`. Unlike `resume`, it never steps round a damaged one."""
        self._newest = self.parent = _last(listing)
        self._head = None

    def resume(self, parent: int | None) -> int:
        def open_parent(listing: Listing) -> tuple[Head, int | None]:
            version = self.folder.newest_sound(listing, listing.highest) if parent is None else parent
            if version is None:
                raise CheckpointError(f"{self.folder.store} holds no version that can be read; publish an export")
            return self._open(version, listing), _last(listing)

        head, self._newest = self.folder.read(open_parent)
        self._head, self.parent = head, head.version
        return head.version

    def head(self) -> tuple[Listing, Head]:
        """Raises unless the folder is as this writer left it."""
        listing, store = self._list_for_writing(exclusive=True), self.folder.store
        if self.parent is None:
            raise CheckpointError(f"{store} holds no version to update; publish an export first")
        if self._head is None:
            try:
                self._head = self.folder.read(partial(self._open, self.parent), listing)
            except DAMAGE as error:
                raise CheckpointError(f"{error}; publish a whole export, or call resume() to step round it") from error
        elif self.folder.content_id(listing, self.parent) != self._head.content_id:
            raise ConflictError(f"version {self.parent} in {store} has been replaced; call resume() to go on from it")
        return listing, self._head

    def append(self, listing: Listing, head: Head, delta: Delta, exported: bool = False) -> int:
        """Writes a delta that has passed `Schema.check`. With `exported`, servers may judge its result by itself."""
        header = self._write_delta(listing, head.version, head.content_id, delta, exported)
        head.schema.advance(delta, header.time)
        advance_ties(delta, head.ties)
        head.version, head.content_id, self._head = header.version, header.content_id, head
        self._published(listing, header, head.schema)
        return header.version

    def publish(
        self,
        export: Export,
        keys: Mapping[str, Any] | None,
        spare_rows: Mapping[str, Any],
        *,
        full: bool = False,
        own_names: Collection[str] = (),
        exclusive: bool = False,
    ) -> Published:
        """An export says everything, so unless `exclusive` it may follow a version that somebody else wrote."""
        schema = Schema(export, {})
        ties = self._ties(schema, lambda name, *span: read_rows(export.tensors[name], *span)) if keys else []
        ledgers = build_ledgers(schema, ties, keys or {}, spare_rows, time.time())
        listing = self._list_for_writing(exclusive)
        parent = self.parent if _last(listing) == self._newest else _last(listing)
        if keys is None and self.folder.read(partial(self._is_keyed, parent), listing):
            raise DeltaError(
                f"the model in {self.folder.store} has keyed inputs, and an export does not say which row a key has; "
                "give its keys, or keys={} (--no-keys) to serve by row number from now on"
            )
        header, obstacle = None, ""
        if parent is None:
            self._refuse_repository()
        elif not full:
            try:
                head, delta = self._difference(listing, parent, export, ledgers, own_names)
            except NoDeltaError as error:
                obstacle = str(error)
            else:
                self._require_number(listing.highest + 1)
                header = self._write_delta(listing, parent, head.content_id, delta, exported=True)
                (schema := head.schema).advance(delta, header.time)
        if header is None:
            reason = obstacle or ("it is the first version" if parent is None else "a full version was asked for")
            header = self._write_full(listing, export, ledgers, reason)
            level = logging.WARNING if obstacle else logging.INFO
            _log.log(level, "version %d of %s is full: %s", header.version, self.folder.store, reason)
        if self._untied is True:  # with no copies to look for, the next delta need not read the model
            self._head = Head(header.version, header.content_id, schema, [])
        self._published(listing, header, schema)
        return Published(header.version, header.kind, obstacle)

    def replace(self, export: Export, ledgers: Mapping[str, Ledger]) -> int:
        """Writes a full version whose keys need no matching with the graph, such as a feature set's."""
        schema, listing = Schema(export, ledgers), self._list_for_writing(exclusive=True)
        header = self._write_full(listing, export, ledgers, "")
        self._head = Head(header.version, header.content_id, schema, [])
        self._published(listing, header, schema)
        return header.version

    def rollback(self, target: int, *, with_hold: bool = False) -> int:
        content_id = self.folder.read(partial(self._open, target), self.folder.list()).content_id
        with ExitStack() as on_failure:
            # The hold comes first, so whoever sees the rollback sees the hold.
            if with_hold and hold.place_hold(self.folder):
                on_failure.callback(hold.release_hold, self.folder)
            # Listed again, since a trainer may be publishing faster than the target could be verified.
            for _ in range(_ROLLBACK_ATTEMPTS):
                with suppress(ConflictError):
                    listing = self.folder.read(partial(self._restorable, target))
                    version = self._write_delta(listing, target, content_id, Delta()).version
                    on_failure.pop_all()
                    self.folder.read(partial(self._restorable, version))  # a compaction may just have taken the target
                    return version
            raise ConflictError(f"other versions kept arriving in {self.folder.store}; use --hold to stop them")

    def close(self) -> None:
        self._compaction.wait()

    def _list_for_writing(self, exclusive: bool) -> Listing:
        """With `exclusive`, raises unless the newest version is the one that this writer last wrote or opened."""
        listing = self.folder.list(missing_ok=True)
        hold.require_no_hold(self.folder.store, listing)
        if exclusive and (newest := _last(listing)) != self._newest:
            raise ConflictError(
                f"the newest version in {self.folder.store} is {newest}, and this publisher last saw "
                f"{self._newest or 'none'}: somebody else published or rolled back; call resume() to go on from there"
            )
        return listing

    def _restorable(self, version: int, listing: Listing) -> Listing:
        self.folder.chain(listing, version)
        return listing

    def _open(self, version: int, listing: Listing) -> Head:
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

    def _is_keyed(self, version: int | None, listing: Listing) -> bool:
        """If the version cannot be read, whether any snapshot is keyed."""
        bases, before = listing.snapshots, Prunable(listing)
        if version is not None and bases:
            with suppress(CheckpointError, MissingError):
                bases = {self.folder.chain(listing, version).base_id}
        if any(listing.view.stat(f"{SNAPSHOTS}/{content_id}/{VOCABULARIES}") for content_id in bases):
            return True
        if before.lost_by(self.folder.list(missing_ok=True)):
            raise PrunedError(f"{self.folder.store} was compacted while it was read")
        return False

    def _refuse_repository(self) -> None:
        with suppress(MissingError):
            if models := find_models(self.folder.store):
                raise SettingsError(
                    f"{self.folder.store} is a repository, and a version in it would hide its models; "
                    f"publish to one model's folder, such as {next(iter(models.values()))}"
                )

    def _difference(
        self, listing: Listing, parent: int, export: Export, ledgers: Mapping[str, Ledger], own_names: Collection[str]
    ) -> tuple[Head, Delta]:
        def compare(listing: Listing) -> tuple[Head, Delta]:
            with self.folder.replay(listing, parent) as old:
                return Head(parent, old.content_id, old.schema, []), difference(old, export, ledgers, own_names)

        try:
            head, delta = self.folder.read(compare, listing)
        except (*DAMAGE, MissingError) as error:
            raise NoDeltaError(f"version {parent} cannot be read: {error}") from error
        head.schema.check(delta)
        return head, delta

    def _write_delta(
        self, listing: Listing, parent: int, parent_id: str, delta: Delta, exported: bool = False
    ) -> Header:
        progress = self._progress(listing)
        header, parts = encode_delta(listing.highest + 1, parent, parent_id, time.time(), delta, exported, progress)
        if (size := sum(map(len, parts))) > MAX_DELTA_BYTES:
            raise DeltaError(f"the delta has {size} bytes; the limit is {MAX_DELTA_BYTES}: publish a whole export")
        self._create(header, parts)
        return header

    def _write_full(self, listing: Listing, export: Export, ledgers: Mapping[str, Ledger], reason: str) -> Header:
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
        progress = self._progress(listing)
        self._require_number(version)
        header = Header(version, "full", _last(listing), None, content_id, time.time(), reason=reason, ingest=progress)
        self._create(header, encode_full(header))
        return header

    def _progress(self, listing: Listing) -> Progress | None:
        """Every commit passes a topic's offsets on, so they outlive the pruning of the one that first had them."""
        if self.progress is None:
            for version in sorted(listing.commits, reverse=True):
                with suppress(CheckpointError, MissingError):
                    return self.folder.header(listing, version).ingest
        return self.progress

    def _create(self, header: Header, parts: list[Bytes]) -> None:
        if not self.folder.store.create(commit_name(header.version), parts):
            raise self._taken(header.version)
        self._newest = self.parent = header.version
        self._head = None

    def _require_number(self, version: int) -> None:
        """Slow work may outlast even the pruning of the number that it was to have."""
        if self.folder.list().highest >= version:
            raise self._taken(version)

    def _taken(self, version: int) -> ConflictError:
        return ConflictError(
            f"somebody else wrote version {version} in {self.folder.store} first; nothing was published"
        )

    def _published(self, before: Listing, header: Header, schema: Schema) -> None:
        if _last(before) != self._written and not schema.features:  # a change to features keeps a rollback
            hold.warn_if_rollback_undone(self.folder, before, header)
        self._written = header.version
        self._compaction.published(header.version, schema)


def _last(listing: Listing) -> int | None:
    return listing.versions[-1] if listing.versions else None
