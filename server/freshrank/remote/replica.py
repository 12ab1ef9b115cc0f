"""A replica's side of the remote store, for one folder: where it can start, when its floor rises, and its leases."""

import logging
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.remote import Record, read_records
from freshrank.checkpoints.reading.ancestry import Ancestry
from freshrank.checkpoints.reading.repository import Listing, ModelFolder
from freshrank.checkpoints.storage.store import Store
from freshrank.remote.namespace import Namespace
from freshrank.remote.remote_model import RemoteModel
from freshrank.remote.valkey import Valkey
from session_group.errors import RemoteError
from session_group.tables.remote.version import RemoteVersion

_log = logging.getLogger(__name__)
TIMEOUT_S = 1
_RENEWED_S = 1  # lost rows are reported with the lease
_REWRITTEN_S = 0.1  # at most this often, however quickly versions come


class Replica:
    """Used by one update thread. Each pass over a listing starts with `refresh`."""

    def __init__(self, store: Store, url: str) -> None:
        self.folder = ModelFolder(store)  # it takes the records' word for what a hand-dropped version holds
        self._valkey, self._ancestry = Valkey(url, TIMEOUT_S), Ancestry(self.folder)
        self.starts: set[int] = set()  # the versions that can be opened with no earlier one
        self.store_name = self._valkey.name
        self._records: dict[str, Record] = {}
        self._namespaces: dict[str, Namespace] = {}  # those that have been seen in this store
        self._unreachable = ""
        self._id = secrets.token_hex(8)
        self._held: Mapping[Namespace, Mapping[int, str]] = {}
        self._opened: Mapping[Namespace, Mapping[int, str]] = {}  # for a model that is being loaded
        self._leased, self._lease_failed = set[Namespace](), False
        self._changed, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_leases, name="leases", daemon=True)
        self._thread.start()

    def refresh(self, listing: Listing) -> bool:
        """Returns whether the `starts` have changed."""
        self._records, self._unreachable = read_records(self.folder.store, listing.view, self._records), ""
        self._namespaces = {name: known for name, known in self._namespaces.items() if name in self._records}
        for name, record in self._records.items():
            if record.bases and name not in self._namespaces:
                namespace = Namespace(self._valkey, name, record.partitions)
                try:
                    self._namespaces.update([(name, namespace)] if any(namespace.markers()) else [])
                except RemoteError as error:
                    self._unreachable = str(error)
        before, self.starts = self.starts, set()
        for record in sorted(self._usable(), key=lambda one: one.time):
            base, target = record.bases[-1], record.target
            if base.version in listing.dropped:
                self.folder.assume_content_id(listing, base.version, base.content_id)
            if self._ancestry.since(listing, target.version, target.version, target.content_id) is not None:
                self.starts.add(target.version)
        return self.starts != before

    def why_not_stored(self, version: int) -> str:
        return self._unreachable or (
            f"the remote store {self.store_name} holds no base for version {version}; it is served once "
            f"`freshrank sync MODEL_FOLDER --to {self.store_name}` has written one"
        )

    def open(self, listing: Listing, version: int) -> RemoteModel:
        """A version that descends from one of the `starts`. It is leased until the next call of `hold`."""
        for record in sorted(self._usable(), key=lambda one: (one.crowded, -one.target.version)):
            base, target = record.bases[-1], record.target
            if self._ancestry.since(listing, version, target.version, target.content_id) is not None:
                if (deltas := self._ancestry.since(listing, version, base.version, base.content_id)) is None:
                    raise CheckpointError(f"the versions after {base.version}, the remote store's base, are missing")
                namespace = self._namespaces[record.namespace]
                self._opened = {namespace: {version: ""}}
                self._leased.add(namespace)
                namespace.lease(self._id, {version: "", **self._held.get(namespace, {})})
                try:
                    model = RemoteModel(self.folder.store, record, namespace, base)
                except MissingError as error:
                    raise RemoteError(f"the remote store's base is moving: {error}") from None
                for number in deltas:
                    model.apply(self.folder.read_commit(number))
                return model
        raise RemoteError(self.why_not_stored(version))

    def hold(self, versions: Mapping[RemoteVersion, str]) -> None:
        """Leases these, in place of all that were leased. Each comes with its content id, if that is known."""
        held: dict[Namespace, dict[int, str]] = {}
        for version, content_id in versions.items():
            held.setdefault(_namespace_of(version), {})[version.path[-1]] = content_id
        if held != self._held or self._opened:
            self._held, self._opened = held, {}
            self._changed.set()

    def floor_for(self, listing: Listing, version: RemoteVersion, content_id: str) -> int | None:
        """The store's base, if it is ahead of a version's floor and that version descends from it."""
        record = self._records.get(_namespace_of(version).name)
        if record and (base := record.bases[-1]).version in version.path[1:]:
            with suppress(CheckpointError, MissingError):  # the folder may hold another history under these numbers
                deltas = self._ancestry.since(listing, version.path[-1], base.version, base.content_id)
                if deltas is not None and self.folder.content_id(listing, version.path[-1]) == content_id:
                    return base.version
        return None

    def is_stranded(self, version: RemoteVersion) -> bool:
        """Whether its namespace is going, or has moved to where the version cannot read it."""
        record = self._records.get(_namespace_of(version).name)
        return record is None or record.retired or record.target.version not in version.path

    def renew_leases(self) -> None:
        """It also ends those that are no longer needed."""
        parts = self._opened, self._held
        for namespace in self._leased.union(*parts):
            versions = dict(version for part in parts for version in part.get(namespace, {}).items())
            try:
                namespace.lease(self._id, versions)
            except RemoteError as error:
                if not self._lease_failed:
                    _log.warning("the lease on %s cannot be renewed: %s", self.folder.store, error)
                self._lease_failed = True
            else:
                (self._leased.add if versions else self._leased.discard)(namespace)
                self._lease_failed = False

    def close(self) -> None:
        self._closed.set()
        self._changed.set()
        self._thread.join()
        self._held = self._opened = {}
        self.renew_leases()
        self._valkey.close()

    def _usable(self) -> list[Record]:
        return [record for name, record in self._records.items() if name in self._namespaces and not record.retired]

    def _keep_leases(self) -> None:
        while not self._closed.wait(_REWRITTEN_S):
            self._changed.clear()
            self.renew_leases()
            if not self._closed.is_set():
                self._changed.wait(_RENEWED_S)


def _namespace_of(version: RemoteVersion) -> Namespace:
    assert isinstance(version.source.base, Namespace)
    return version.source.base
