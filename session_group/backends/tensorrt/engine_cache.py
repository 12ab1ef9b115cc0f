"""TensorRT's engines on disk: a folder for each key. A cache that cannot be read or written is a miss.

The provider names an engine by the graph's names alone and writes it in place, so it only ever sees a private copy
of one key's folder, which is published whole.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_FOLDERS = 64
MAX_BYTES = 4 * 2**30


class EngineCache:
    def __init__(self, cache_dir: Path | None) -> None:
        self._root = cache_dir / "engines" if cache_dir else None

    @contextmanager
    def borrowed(self, key: str) -> Iterator[Path]:
        """A private folder with what is cached under the key. It is kept if it changed and the block succeeds."""
        with tempfile.TemporaryDirectory(prefix="freshrank-") as scratch:
            folder = Path(scratch)
            if self._root:
                with suppress(OSError):
                    shutil.copytree(self._root / key, folder, dirs_exist_ok=True)
                    os.utime(self._root / key)
            before = _stamps(folder)
            yield folder
            if self._root and _stamps(folder) != before:
                with suppress(OSError):
                    _publish(folder, self._root / key)
                    _evict(self._root)


def _stamps(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def _publish(folder: Path, target: Path) -> None:
    target.parent.mkdir(0o700, parents=True, exist_ok=True)
    staged = target.with_name(uuid.uuid4().hex)
    try:
        shutil.copytree(folder, staged)
        os.utime(staged)
        shutil.rmtree(target, ignore_errors=True)
        staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _evict(root: Path) -> None:
    size = 0
    for count, folder in enumerate(sorted(root.iterdir(), key=lambda path: -path.stat().st_mtime_ns)):
        size += sum(path.stat().st_size for path in folder.glob("*"))
        if count >= MAX_FOLDERS or (count and size > MAX_BYTES):
            shutil.rmtree(folder, ignore_errors=True)
