"""The trainer's side: whole exports and row updates in, versions out."""

import threading
import time
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from freshrank.checkpoints.format.key_index import unique
from freshrank.checkpoints.format.keybook import Keybook
from freshrank.checkpoints.publishing.assignment import Admission, Draft
from freshrank.checkpoints.publishing.compaction import KEEP_VERSIONS
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.replay import Replay, spans
from session_group.delta import Delta
from session_group.errors import DeltaError, SettingsError
from session_group.graph.export import read_export
from session_group.tensors import Array


class Publisher:
    """Writes the versions of one model to a folder or an `s3://` URL. Calls from several threads take turns.

    A call that raises has published nothing, unless the store failed after taking the write; `resume` then tells.

    Args:
        model_folder: The model's own folder. It is created by the first `publish`.
        parent: The version to go on from, if not the newest.
        admit_after: How often a new key must be seen before it gets a row.
        untied: Tables that only happen to equal others, and are not copies of them. True means all.
        keep_versions: How many versions automatic compaction keeps restorable. None turns it off.
        compaction_guards: Whether compaction first runs a server's guards, so as to keep the last good version.
    """

    def __init__(
        self,
        model_folder: str | Path,
        *,
        parent: int | None = None,
        admit_after: int = 1,
        untied: Collection[str] | bool = (),
        keep_versions: int | None = KEEP_VERSIONS,
        compaction_guards: bool = True,
    ) -> None:
        if admit_after < 1:
            raise SettingsError(f"admit_after is {admit_after}; it must be at least 1")
        self._lock = threading.RLock()
        self._admission = Admission(admit_after)
        self._writer = Writer(model_folder, keep_versions, untied, compaction_guards)
        if parent is not None:
            self.resume(parent)

    @property
    def version(self) -> int | None:
        """The version that the next update follows."""
        return self._writer.parent

    def publish(
        self,
        onnx_path: str | Path,
        *,
        keys: Mapping[str, Any] | None = None,
        spare_rows: Mapping[str, Any] | None = None,
        full: bool = False,
    ) -> int:
        """Publishes an export, as a delta if only its values differ, and returns the new version.

        Args:
            keys: For each keyed input, its keys in row order with None for a row that has none; or a mapping of key
                to row; or a pair (keys, rows).
            spare_rows: For a keyed input, rows that new keys may take. No other row without a key is ever given out.
            full: Write a full version even if a delta would do.
        """
        with self._lock:
            export = read_export(Path(onnx_path).expanduser())
            return self._writer.publish(export, keys, spare_rows or {}, full=full).version

    def update(
        self,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
        *,
        removed: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | None = None,
        counts: Mapping[str, Any] | None = None,
    ) -> int:
        """Publishes a delta, whole or not at all, and returns the new version.

        Args:
            rows: For each table, (ids, values). The ids of a keyed table are its raw keys.
            removed: For a keyed input or table, keys to remove. Unknown ones are passed over.
            weights: Whole values of initializers, by their names in the export.
            counts: For a keyed table in `rows`, how often each key was seen, for `admit_after`. The default is once.
        """
        with self._lock:
            listing, head = self._writer.head()
            draft = Draft(head.schema, head.ties, self._admission)
            delta = draft.build(rows or {}, removed or {}, weights or {}, counts or {})
            version = self._writer.append(listing, head, head.checked(delta))
            for sighting in draft.sightings:
                self._admission.record(*sighting)
            return version

    def evict(
        self, name: str | None = None, *, older_than_s: float | None = None, norm_below: float | None = None
    ) -> dict[str, Array]:
        """Removes stale keys in one version, if there are any, and returns them by vocabulary.

        Args:
            name: A keyed input or table. The default is all.
            older_than_s: Keys none of whose rows has been published for this long.
            norm_below: Keys whose rows, joined across their tables, have a smaller L2 norm.
        """
        limits = [limit for limit in (older_than_s, norm_below) if limit is not None]
        if not limits or not all(limit >= 0 for limit in limits):
            raise SettingsError("evict needs older_than_s or norm_below, of at least 0")
        with self._lock:
            _, head = self._writer.head()
            books = list(head.schema.books.values()) if name is None else [head.schema.book_of(name)]
            if not books:
                raise DeltaError("the model has no keyed input to evict from; publish it with keys=")
            cutoff = -np.inf if older_than_s is None else time.time() - older_than_s
            rows = {book.name: book.rows_older_than(cutoff) for book in books}
            if norm_below is not None:
                faint = self._writer.folder.read(partial(self._faint, head.version, books, norm_below))
                rows = {name: unique(np.concatenate([rows[name], faint[name]])) for name in rows}
            changes = {book.name: book.removal(rows[book.name]) for book in books if len(rows[book.name])}
            if changes:
                # Listed again, since reading the norms may have taken long.
                self._writer.append(*self._writer.head(), Delta(keys=changes))
            return {name: change.removed for name, change in changes.items()}

    def resume(self, parent: int | None = None) -> int:
        """Goes on from `parent`, or else from the newest version that can be read, and returns that version."""
        with self._lock:
            return self._writer.resume(parent)

    def close(self) -> None:
        """Waits for a compaction in progress. The interpreter does the same before it exits."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _faint(self, version: int, books: list[Keybook], limit: float, listing: Listing) -> dict[str, Array]:
        with self._writer.folder.replay(listing, version) as replay:
            return {book.name: _faint_rows(replay, book, limit) for book in books}


def _faint_rows(replay: Replay, book: Keybook, limit: float) -> Array:
    squares = np.zeros(max(replay.schema.types[table].shape[0] for table in book.tables))
    for table in (table for table in book.tables if replay.schema.types[table].dtype.kind == "f"):
        for start, stop in spans(replay.schema.types[table]):
            block = replay.rows(table, start, stop).reshape(stop - start, -1)
            squares[start:stop] += np.square(block, dtype=np.float64).sum(axis=1)
    rows = book.keyed_rows()
    faint: Array = rows[np.sqrt(squares[rows]) < limit]
    return faint
