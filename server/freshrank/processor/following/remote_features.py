"""What a feature set's follower does differently when the set is in a remote store."""

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.format.features import set_folder
from freshrank.checkpoints.reading.repository import Listing
from freshrank.checkpoints.storage.store import Store
from freshrank.remote.replica import Replica
from session_group.features.records import RECORDS
from session_group.features.remote_sets import RemoteFeatureSet
from session_group.features.sets import FeatureSet
from session_group.tensors import Array, quote


class RemoteFeatures(Replica):
    def __init__(self, store: Store, url: str, cache_bytes: int) -> None:
        super().__init__(store, url)
        self._cache_bytes = cache_bytes

    def open_set(self, listing: Listing, version: int, unknown: Array) -> tuple[RemoteFeatureSet, str]:
        """With its content id."""
        model, name = self.open(listing, version), self.folder.store.name
        if (schema := model.features) is None or set_folder(schema.key) != name or list(model.keys) != [schema.key]:
            raise CheckpointError(f"it is not a version of the features of {quote(name)}")
        sizes = model.rows[RECORDS], model.keys[schema.key]
        return RemoteFeatureSet(schema, model.version, *sizes, unknown, self._cache_bytes), model.content_id

    def has_left(self, held: FeatureSet | RemoteFeatureSet | None) -> bool:
        return isinstance(held, RemoteFeatureSet) and self.is_stranded(held.newest.remote)

    def follow(self, listing: Listing, held: FeatureSet | RemoteFeatureSet | None, content_id: str) -> None:
        """Drops the changes that the store has absorbed, and leases the versions that requests may still read."""
        if isinstance(held, RemoteFeatureSet):
            if (floor := self.floor_for(listing, held.newest.remote, content_id)) is not None:
                held.raise_floor(floor)
            self.hold(dict.fromkeys(held.held, "") | {held.newest.remote: content_id})
