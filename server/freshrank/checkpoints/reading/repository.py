"""Reads a repository: its models, their versions, and the way from a whole model to any version."""

import tempfile
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from freshrank.checkpoints.errors import CheckpointError, MissingError, StoreError
from freshrank.checkpoints.format import container
from freshrank.checkpoints.format.commit import Commit, Header, commit_name, decode_commit, decode_header
from freshrank.checkpoints.format.snapshot import SNAPSHOTS, Base, export_id, read_manifest, verified_base, write_model
from freshrank.checkpoints.reading.listing import ChoiceReader, Listing, Nothing
from freshrank.checkpoints.reading.pruning import Prunable, PrunedError
from freshrank.checkpoints.reading.replay import Replay
from freshrank.checkpoints.storage.local import file_errors
from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.checkpoints.storage.store import Stat, Store, View, require_space
from session_group.errors import DeltaError, ModelError
from session_group.graph.export import read_export

__all__ = ["Base", "Chain", "Listing", "ModelFolder", "export_id", "find_models", "find_unversioned"]

DAMAGE = (CheckpointError, DeltaError, ModelError)  # what reading a version raises if the fault is its own
_FIRST_READ_BYTES = 32 * 2**10
_CACHED_HEADERS = 256
_CACHED_IDS = 64
_T = TypeVar("_T")


@dataclass(frozen=True)
class Chain:
    base: int
    base_id: str
    deltas: list[int]  # oldest first


def find_models(store: Store, view: View | None = None) -> dict[str, Store]:
    """The store itself if it is one model's folder, and otherwise the models' folders in it."""
    seen = store.view() if view is None else view

    def is_model(name: str) -> bool:
        header = ModelFolder(store).header
        return bool(
            Listing(seen, header, name).versions
            or Listing(seen, header, name, ChoiceReader(store, name).read(seen)).versions
        )

    if is_model(""):
        return {store.name: store}
    models = {}
    for name in sorted(seen.names()):
        if not name.startswith(".") and name != "lost+found":
            with suppress(StoreError):  # a folder that cannot be read is a model, whose follower reports the cause
                if not is_model(name):
                    continue
            models[name] = store.child(name)
    return models


def find_unversioned(view: View, models: Collection[str], files: Sequence[str]) -> dict[str, str]:
    """The folders that are not among `models` and hold one of `files`, each with the first that it holds."""
    found = {}
    for name in view.names():
        if name not in models and not name.startswith(".") and name.isprintable():
            with suppress(StoreError):
                if file := next((file for file in files if view.stat(f"{name}/{file}")), None):
                    found[name] = file
    return found


class ModelFolder:
    """Safe to use from several threads."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._choice = ChoiceReader(store)
        self._lock = threading.Lock()
        self._headers: dict[tuple[int, Stat | None], Header] = {}
        self._export_ids: dict[Hashable, str] = {}

    def list(self, *, missing_ok: bool = False) -> Listing:
        try:
            return self.listing_of(self.store.view())
        except MissingError:
            if not missing_ok:
                raise
            return self.listing_of(Nothing())

    def listing_of(self, view: View) -> Listing:
        return Listing(view, self.header, choice=self._choice.read(view))

    def read(self, reader: Callable[[Listing], _T], listing: Listing | None = None) -> _T:
        """Calls `reader` with a listing, and again with a new one whenever it fails because files were pruned.

        No limit on attempts is needed: each one that is lost has seen history deleted, and so has less left to read.
        """
        listing = listing or self.list(missing_ok=True)
        while True:
            before = Prunable(listing)
            try:
                return reader(listing)
            except (MissingError, *DAMAGE) as error:
                listing = self.list(missing_ok=True)
                if not (isinstance(error, PrunedError) or before.lost_by(listing)):
                    raise

    def read_commit(self, version: int) -> Commit:
        name = commit_name(version)
        return decode_commit(self.store.read(name), version, f"{self.store}/{name}")

    def header(self, listing: Listing, version: int) -> Header:
        """A commit's verified header, without its data."""
        name = commit_name(version)
        key = version, listing.view.stat(name)
        if (header := self._headers.get(key)) is None:
            data = self.store.read(name, _FIRST_READ_BYTES)
            if len(data) == _FIRST_READ_BYTES < container.head_bytes(data):
                data = self.store.read(name, container.head_bytes(data))
            header = decode_header(data, version, f"{self.store}/{name}")
            with self._lock:
                if len(self._headers) >= _CACHED_HEADERS:
                    del self._headers[next(iter(self._headers))]
                self._headers[key] = header
        return header

    def content_id(self, listing: Listing, version: int) -> str:
        """A hand-dropped version's files are hashed, once for each state that they are seen in."""
        self._require(listing, version)
        if version in listing.commits:
            return self.header(listing, version).content_id
        if known := self._export_ids.get((version, listing.folder_stamp(listing.dropped[version]))):
            return known
        with self.open_base(listing, version) as base:
            return base.content_id

    def assume_content_id(self, listing: Listing, version: int, content_id: str) -> None:
        """Saves reading a hand-dropped version, whose files somebody else has hashed."""
        with self._lock:
            self._export_ids[version, listing.folder_stamp(listing.dropped[version])] = content_id

    def confirm_parent(self, listing: Listing, child: int, parent: int, wanted_id: str | None) -> str:
        """The parent's content id. Raises unless it is the one that the child was made from."""
        if parent not in listing.commits and parent not in listing.dropped:
            raise CheckpointError(f"the parent of version {child}, version {parent}, is missing")
        if (found := self.content_id(listing, parent)) != wanted_id:
            raise CheckpointError(
                f"version {child} is from another history: it follows a version {parent} with content {wanted_id}, "
                f"and version {parent} here has {found}"
            )
        return found

    def chain(self, listing: Listing, version: int, *, longest: bool = False) -> Chain:
        """The nearest whole model behind a version, or with `longest` the furthest, and the deltas from there."""
        content_id = self.content_id(listing, version)
        deltas: list[int] = []
        found: tuple[int, str, int] | None = None
        try:
            while True:
                if version in listing.dropped or content_id in listing.snapshots:
                    found = version, content_id, len(deltas)
                    if not longest or version in listing.dropped:
                        break
                header = self.header(listing, version)
                if header.kind == "full" or header.parent is None:
                    raise CheckpointError(f"the snapshot of version {version}, {content_id}, is not in {self.store}")
                deltas.append(version)
                content_id = self.confirm_parent(listing, version, header.parent, header.parent_id)
                version = header.parent
        except (CheckpointError, MissingError):
            if found is None:
                raise
        return Chain(found[0], found[1], deltas[: found[2]][::-1])

    @contextmanager
    def open_base(self, listing: Listing, version: int) -> Iterator[Base]:
        """A version that is hand-dropped or has a snapshot, verified. Its files are valid inside the block only."""
        self._require(listing, version)
        content_id = "" if version in listing.dropped else self.header(listing, version).content_id
        name = listing.dropped.get(version, f"{SNAPSHOTS}/{content_id}")
        source, files = self.store.child(name), listing.view.files(name)
        stamp = listing.folder_stamp(name)
        if content_id and content_id not in listing.snapshots:
            raise CheckpointError(f"the snapshot of version {version}, {content_id}, is not in {self.store}")
        with _on_disk(source, files) as folder:
            if content_id:
                base = verified_base(folder, read_manifest(source, content_id), str(source))
                base = replace(base, time=self.header(listing, version).time)  # a rollback shares its target's snapshot
            else:
                try:
                    export = read_export(folder / listing.export_name(version))
                    content_id = self._export_ids.get((version, stamp)) or export_id(export)
                except ModelError as error:
                    raise CheckpointError(str(error).replace(str(folder), str(source))) from error
                base = Base(export, content_id, max((file.modified for file in files.values()), default=0), {})
            yield base
        if self.list().folder_stamp(name) != stamp:
            raise CheckpointError(f"the files in {source} changed while they were read")
        if version in listing.dropped:
            with self._lock:
                if len(self._export_ids) >= _CACHED_IDS:
                    self._export_ids.clear()
                self._export_ids[version, stamp] = content_id

    def commits(self, chain: Chain, base: Base) -> Iterator[Commit]:
        """A chain's deltas, each confirmed to follow the one before: files may have changed since it was made."""
        content_id = base.content_id
        for version in chain.deltas:
            commit = self.read_commit(version)
            if commit.kind != "delta" or commit.parent_id != content_id:
                raise CheckpointError(f"version {version} or its parent changed in {self.store} while it was read")
            content_id = commit.content_id
            yield commit

    @contextmanager
    def replay(
        self,
        listing: Listing,
        version: int,
        scratch: Path | None = None,
        reading: Callable[[int], None] = lambda _: None,
    ) -> Iterator[Replay]:
        """Any version's values, inside the block. A delta that does not fit its parent raises DeltaError.

        `reading` is told of each version before it is read.
        """
        chain = self.chain(listing, version)
        with ExitStack() as stack:
            try:
                reading(chain.base)
                base = stack.enter_context(self.open_base(listing, chain.base))
            except CheckpointError:
                # A damaged snapshot is no loss while the history that it was made from is still there.
                nearest, chain = chain, self.chain(listing, version, longest=True)
                if chain.base_id == nearest.base_id:
                    raise
                base = stack.enter_context(self.open_base(listing, chain.base))
            replay, commits = Replay(base, scratch or Path(tempfile.gettempdir())), self.commits(chain, base)
            for step in chain.deltas:
                reading(step)
                replay.apply(next(commits))
            yield replay

    def newest_sound(self, listing: Listing, highest: int) -> int | None:
        """The newest version up to `highest` whose files are whole and whose deltas all fit. Call it in `read`."""
        broken, before = set[int](), Prunable(listing)
        for version in reversed(listing.versions):
            if version > highest or version in broken:
                continue
            read, steps = [version], [version]
            try:
                chain = self.chain(listing, version)
                steps = [chain.base, *chain.deltas]
                if broken.isdisjoint(steps):
                    with self.replay(listing, version, reading=read.append):
                        return version
            except DAMAGE as error:
                if before.lost_by(self.list()):
                    raise PrunedError(f"{self.store} was compacted while version {version} was read") from error
                broken.update(step for step in steps if step >= read[-1])
        return None

    def materialise(self, listing: Listing, version: int, folder: Path) -> Base:
        """Writes any version as a whole export into a local folder."""
        with file_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with self.replay(listing, version, folder) as replay:
            path = write_model(folder, replay.model, replay.schema.types, replay.blocks)
        time = self.header(listing, version).time if version in listing.commits else replay.time
        return Base(read_export(path), replay.content_id, time, replay.schema.ledgers())

    def _require(self, listing: Listing, version: int) -> None:
        if version in listing.conflicts:
            raise CheckpointError(
                f"version {version} is a conflict: {self.store} holds the hand-dropped folder "
                f"{listing.dropped[version]} and another version with that number; give the folder a new number"
            )
        if version not in listing.commits and version not in listing.dropped:
            held = f"versions {listing.versions[0]} to {listing.versions[-1]}" if listing.versions else "no version"
            raise CheckpointError(f"version {version} is not in {self.store}, which holds {held}")


@contextmanager
def _on_disk(source: Store, files: Mapping[str, Stat]) -> Iterator[Path]:
    if source.local_path:
        yield source.local_path
        return
    with scratch_folder() as folder:
        require_space(folder, sum(file.size for file in files.values()), f"downloading {source}")
        for name in files:
            if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
                raise CheckpointError(f"{source} holds a file whose name leads outside it")
            with file_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(source.blocks(name))
        yield folder
