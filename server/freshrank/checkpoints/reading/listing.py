"""Which versions a model's folder holds."""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.commit import Header, commit_name
from freshrank.checkpoints.format.snapshot import MANIFEST, MODEL, SNAPSHOTS
from freshrank.checkpoints.storage.store import Stat, Store, View
from freshrank.config.triton import TRITON_CONFIG
from freshrank.config.triton.choice import Choice, take_choice
from freshrank.config.triton.pbtxt import MAX_BYTES, parse_pbtxt
from session_group.tensors import quote

# Names are matched in one call over their joined text, since a listing is made for every delta.
_COMMITS = re.compile(r"/(0|[1-9][0-9]{0,17})\.safetensors(?=/)")
_FOLDERS = re.compile(r"/([0-9]{1,18})(?=/)")
CONTENT_ID = re.compile(r"[0-9a-f]{32}")
_NO_CHOICE = Choice()


class Nothing:
    """The view of a folder that does not exist."""

    def names(self, folder: str = "") -> list[str]:
        return []

    def stat(self, name: str) -> Stat | None:
        return None

    def files(self, folder: str) -> dict[str, Stat]:
        return {}


class ChoiceReader:
    """Reads what a folder's `config.pbtxt` chooses, whenever that file has changed. Threads may share it."""

    def __init__(self, store: Store, root: str = "") -> None:
        self._store, self._name = store, f"{root}/{TRITON_CONFIG}" if root else TRITON_CONFIG
        self._known: tuple[Stat | None, Choice] = None, _NO_CHOICE

    def read(self, view: View) -> Choice:
        """While the file is broken, the last choice holds. Whoever reads the model's settings reports the fault."""
        (known, choice), stat = self._known, view.stat(self._name)
        if stat != known:
            with suppress(ValueError, MissingError):
                choice = take_choice(parse_pbtxt(self._store.read(self._name, MAX_BYTES + 1)) if stat else {})
            self._known = stat, choice
        return choice


class Listing:
    def __init__(
        self, view: View, header: Callable[["Listing", int], Header], root: str = "", choice: Choice = _NO_CHOICE
    ) -> None:
        self.view, self._header, self.choice = view, header, choice
        names = f"/{'/'.join(view.names(root))}/"
        self.commits = set(map(int, _COMMITS.findall(names)))
        self.dropped: dict[int, str] = {}  # each hand-dropped version's folder
        self.conflicts: set[int] = set()
        self.highest = max(self.commits, default=0)  # also counts folders that hold no export yet
        for folder in sorted(_FOLDERS.findall(names)):
            version = int(folder)
            if inside := view.names(f"{root}/{folder}" if root else folder):
                self.highest = max(self.highest, version)
            if _exports(inside) or choice.export.partition("/")[0] in inside:
                if version in self.commits or version in self.dropped:
                    self.conflicts.add(version)
                self.dropped[version] = folder
        self.versions = sorted(self.commits.union(self.dropped))

    @cached_property
    def snapshots(self) -> set[str]:
        """The content ids of the snapshots that have their manifest."""
        names = filter(CONTENT_ID.fullmatch, self.view.names(SNAPSHOTS))
        return {name for name in names if self.view.stat(f"{SNAPSHOTS}/{name}/{MANIFEST}")}

    @property
    def highest_chosen(self) -> int:
        """No version above it may serve."""
        return max(self.choice.versions.intersection(self.versions), default=self.highest)

    def export_name(self, version: int) -> str:
        """The model file in a hand-dropped version's folder."""
        folder, named = self.dropped[version], self.choice.export
        names = [named] if named else _exports(self.view.names(folder))
        if MODEL not in names and len(names) != 1:
            raise CheckpointError(f"version {version} holds {len(names)} .onnx files; name the one to serve {MODEL}")
        name = MODEL if MODEL in names else names[0]
        # Triton keeps an export that has external data in a folder of that name.
        if self.view.stat(f"{folder}/{name}/{MODEL}"):
            return f"{name}/{MODEL}"
        if named and not self.view.stat(f"{folder}/{named}"):
            raise CheckpointError(
                f"version {version} lacks {quote(named)}, the default_model_filename in {TRITON_CONFIG}"
            )
        return name

    def folder_stamp(self, folder: str) -> Hashable:
        return self.choice.export, *sorted(self.view.files(folder).items())

    def stamp(self, version: int) -> Hashable:
        """Changes when any file of the version does, including a full version's snapshot. Compaction leaves it."""
        folder = self.dropped.get(version)
        if folder is None and version in self.commits:
            with suppress(CheckpointError, MissingError):
                header = self._header(self, version)
                folder = f"{SNAPSHOTS}/{header.content_id}" if header.kind == "full" else None
        return self.file_stamp(commit_name(version)), folder and self.folder_stamp(folder)

    def choice_stamp(self) -> Hashable:
        """Changes when the choice does, or a version that it names."""
        return self.choice, *map(self.stamp, sorted(self.choice.versions))

    def file_stamp(self, name: str) -> Hashable | None:
        return self.view.stat(name)


def _exports(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".onnx") and not name.startswith(".")]
