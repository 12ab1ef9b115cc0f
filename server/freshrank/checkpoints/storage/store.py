"""The few things that a repository needs from a folder or a bucket. Names are relative and use `/`."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

from session_group.errors import CapacityError

BLOCK_BYTES = 8 * 2**20
Bytes: TypeAlias = bytes | memoryview


class Stat(NamedTuple):
    """Changes whenever the file does."""

    size: int
    modified: float
    tag: str


class View(Protocol):
    """What a store holds: for a bucket as of one listing, for a local folder as of each call."""

    def names(self, folder: str = "") -> list[str]:
        """The entries directly in a folder; none if it is missing or is a file."""

    def stat(self, name: str) -> Stat | None: ...

    def files(self, folder: str) -> dict[str, Stat]:
        """The files at any depth, by their names within the folder. Hidden ones are left out."""


class Store(ABC):
    """Safe to use from several threads."""

    local_path: Path | None = None
    name: str  # the last component of its location

    @abstractmethod
    def child(self, name: str) -> "Store": ...

    @abstractmethod
    def view(self) -> View: ...

    def view_after(self, name: str, earlier: View) -> View:
        """A cheaper view, which may take from an `earlier` one of this store whatever sorts before `name`."""
        return self.view()

    @abstractmethod
    def read(self, name: str, limit: int | None = None) -> bytes:
        """A file, or at most its first `limit` bytes."""

    @abstractmethod
    def blocks(self, name: str) -> Iterator[Bytes]: ...

    @abstractmethod
    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Makes a file appear whole or not at all. False if the name is taken."""

    @abstractmethod
    def scratch(self) -> Path | None:
        """Where to build what is for `put_file` or `put_folder`; None for the system's temporary folder."""

    @abstractmethod
    def put_file(self, name: str, source: Path) -> None:
        """Makes a file that was built in `scratch` appear whole, in place of any of that name. `source` may be gone."""

    @abstractmethod
    def put_folder(self, name: str, source: Path, last: str) -> None:
        """Moves a flat folder in, so that the file `last` is never there without the others."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Deletes files, and folders with all that they hold. Missing ones are no error."""


def require_space(folder: Path, needed: int, purpose: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise CapacityError(f"{purpose} needs {needed} bytes in {folder}, and {free} are free")
