"""Which versions a model's folder holds."""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.commit import Header, commit_name
from freshrank.checkpoints.format.snapshot import MANIFEST, MODEL, SNAPSHOTS
from freshrank.checkpoints.storage.store import Stat, View

# Names are matched in one call over their joined text, since a listing is made for every delta.
_COMMITS = re.compile(r"/(0|[1-9][0-9]{0,17})\.safetensors(?=/)")
_FOLDERS = re.compile(r"/([0-9]{1,18})(?=/)")
CONTENT_ID = re.compile(r"[0-9a-f]{32}")


class Nothing:
    """The view of a folder that does not exist."""

    def names(self, folder: str = "") -> list[str]:
        return []

    def stat(self, name: str) -> Stat | None:
        return None

    def files(self, folder: str) -> dict[str, Stat]:
        return {}


class Listing:
    def __init__(self, view: View, header: Callable[["Listing", int], Header], root: str = "") -> None:
        self.view, self._header = view, header
        names = f"/{'/'.join(view.names(root))}/"
        self.commits = set(map(int, _COMMITS.findall(names)))
        self.dropped: dict[int, str] = {}  # each hand-dropped version's folder
        self.conflicts: set[int] = set()
        self.highest = max(self.commits, default=0)  # also counts folders that hold no export yet
        for folder in sorted(_FOLDERS.findall(names)):
            version = int(folder)
            if inside := view.names(f"{root}/{folder}" if root else folder):
                self.highest = max(self.highest, version)
            if _exports(inside):
                if version in self.commits or version in self.dropped:
                    self.conflicts.add(version)
                self.dropped[version] = folder
        self.versions = sorted(self.commits.union(self.dropped))

    @cached_property
    def snapshots(self) -> set[str]:
        """The content ids of the snapshots that have their manifest."""
        names = filter(CONTENT_ID.fullmatch, self.view.names(SNAPSHOTS))
        return {name for name in names if self.view.stat(f"{SNAPSHOTS}/{name}/{MANIFEST}")}

    def export_name(self, version: int) -> str:
        """The model file in a hand-dropped version's folder."""
        names = _exports(self.view.names(self.dropped[version]))
        if MODEL not in names and len(names) != 1:
            raise CheckpointError(f"version {version} holds {len(names)} .onnx files; name the one to serve {MODEL}")
        name = MODEL if MODEL in names else names[0]
        # Triton keeps an export that has external data in a folder of that name.
        inner = f"{name}/{MODEL}"
        return inner if self.view.stat(f"{self.dropped[version]}/{inner}") else name

    def folder_stamp(self, folder: str) -> Hashable:
        return tuple(sorted(self.view.files(folder).items()))

    def stamp(self, version: int) -> Hashable:
        """Changes when any file of the version does, including a full version's snapshot. Compaction leaves it."""
        folder = self.dropped.get(version)
        if folder is None and version in self.commits:
            with suppress(CheckpointError, MissingError):
                header = self._header(self, version)
                folder = f"{SNAPSHOTS}/{header.content_id}" if header.kind == "full" else None
        return self.file_stamp(commit_name(version)), folder and self.folder_stamp(folder)

    def file_stamp(self, name: str) -> Hashable | None:
        return self.view.stat(name)


def _exports(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".onnx") and not name.startswith(".")]
