"""A store in a local or mounted folder."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from freshrank.checkpoints.errors import MissingError, StoreError
from freshrank.checkpoints.storage.store import BLOCK_BYTES, Bytes, Stat, Store, View, require_space
from session_group.errors import CapacityError

TEMPORARY_PREFIX = ".freshrank-"
_MAX_DEPTH = 8  # also ends a loop of links
_MAX_ENTRIES = 100_000


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MissingError(f"{error.filename or path}: {error.strerror}") from error
    except OSError as error:
        kind = CapacityError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
        raise kind(f"{error.filename or path}: {error.strerror or error}") from error


class LocalStore(Store):
    def __init__(self, path: Path) -> None:
        # Links are not resolved, so that one which is swapped later is followed to its new target.
        self.local_path = self._path = Path(os.path.abspath(path))  # noqa: PTH100
        self.name = self._path.name

    def __str__(self) -> str:
        return str(self._path)

    def child(self, name: str) -> Store:
        return LocalStore(self._path / name)

    def view(self) -> View:
        with file_errors(self._path):
            return _LocalView(self._path, os.listdir(self._path))  # noqa: PTH208

    def read(self, name: str, limit: int | None = None) -> bytes:
        with file_errors(path := self._path / name), _regular(path).open("rb") as file:
            return file.read() if limit is None else file.read(min(limit, os.fstat(file.fileno()).st_size))

    def blocks(self, name: str) -> Iterator[Bytes]:
        with file_errors(path := self._path / name), _regular(path).open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        temporary = self.scratch() / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
        with file_errors(path := self._path / name):
            require_space(self._path, sum(map(len, parts)), f"writing {name}")
            try:
                with temporary.open("xb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                # Both refuse a name that is taken. On POSIX, a rename would replace it.
                (os.rename if os.name == "nt" else os.link)(temporary, path)
            except FileExistsError:
                return False
            finally:
                temporary.unlink(missing_ok=True)
        _sync_folder(self._path)
        return True

    def scratch(self) -> Path:
        with file_errors(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
        return self._path

    def put_file(self, name: str, source: Path) -> None:
        with file_errors(target := self._path / name):
            with source.open("rb+") as file:
                os.fsync(file.fileno())
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
        _sync_folder(target.parent)

    def put_folder(self, name: str, source: Path, last: str) -> None:
        with file_errors(target := self._path / name):
            for path in source.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            _sync_folder(source)
            target.parent.mkdir(exist_ok=True)
            try:
                source.rename(target)
            except OSError:
                if not target.is_dir():
                    raise
                for path in sorted(source.iterdir(), key=lambda path: path.name == last):
                    path.replace(target / path.name)
        _sync_folder(target.parent)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(MissingError), file_errors(path := self._path / name):
                if path.is_dir() and not path.is_symlink():
                    # Moved aside first, since another compaction may be writing a snapshot of the same name.
                    shutil.rmtree(path.rename(self._path / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"))
                else:
                    path.unlink()


class _LocalView:
    def __init__(self, path: Path, top: list[str]) -> None:
        self._path, self._top = path, top

    def names(self, folder: str = "") -> list[str]:
        if not folder:
            return self._top
        with suppress(MissingError), file_errors(path := self._path / folder):
            return os.listdir(path)  # noqa: PTH208
        return []

    def stat(self, name: str) -> Stat | None:
        with suppress(MissingError), file_errors(path := self._path / name):
            found = path.stat()
            if stat.S_ISREG(found.st_mode):
                return Stat(found.st_size, found.st_mtime, f"{found.st_ino}-{found.st_mtime_ns}")
        return None

    def files(self, folder: str) -> dict[str, Stat]:
        files: dict[str, Stat] = {}
        pending, seen = [""], 0
        while pending:
            inner = pending.pop()
            for name in self.names(f"{folder}/{inner}"):
                if (seen := seen + 1) > _MAX_ENTRIES:
                    raise StoreError(f"{self._path / folder} holds over {_MAX_ENTRIES} entries")
                if name.startswith("."):
                    continue
                if found := self.stat(f"{folder}/{inner}{name}"):
                    files[inner + name] = found
                elif inner.count("/") < _MAX_DEPTH:
                    pending.append(f"{inner}{name}/")
        return files


def _regular(path: Path) -> Path:
    """Opening a pipe would wait for ever."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise StoreError(f"{path} is not a regular file")
    return path


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows and some network mounts cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
