"""Plans on disk, by content, settings and library versions. A cache that is damaged or cannot be written is a miss."""

import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import onnx
import xxhash

import session_group
from session_group.backends import runtime
from session_group.plan import Brief, Plan

_MAX_PLANS = 256
_MAX_BYTES = 2**30
_CHECKSUM_BYTES = 16


def default_cache_dir() -> Path:
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME") or "/nonexistent") / ".cache")
        / "freshrank"
    )


class PlanCache:
    def __init__(self, folder: Path | None) -> None:
        self._folder = (folder or default_cache_dir()) / "plans"

    def get(self, content_id: str, brief: Brief) -> Plan | None:
        path = self._path(content_id, brief)
        with suppress(OSError, msgspec.DecodeError):
            data = memoryview(path.read_bytes())
            if xxhash.xxh3_128_digest(data[_CHECKSUM_BYTES:]) == data[:_CHECKSUM_BYTES]:
                with suppress(OSError):
                    path.touch()
                return msgspec.msgpack.decode(data[_CHECKSUM_BYTES:], type=Plan)
        return None

    def put(self, content_id: str, brief: Brief, plan: Plan) -> None:
        data = msgspec.msgpack.encode(plan)
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            temporary = self._folder / uuid.uuid4().hex
            try:
                temporary.write_bytes(xxhash.xxh3_128_digest(data) + data)
                temporary.replace(self._path(content_id, brief))
            finally:
                temporary.unlink(missing_ok=True)
            self._evict()

    def _evict(self) -> None:
        newest_first = sorted(((path.stat(), path) for path in self._folder.iterdir()), key=lambda e: -e[0].st_mtime)
        size = 0
        for count, (stat, path) in enumerate(newest_first):
            size += stat.st_size
            if count >= _MAX_PLANS or (count and size > _MAX_BYTES):
                path.unlink()

    def _path(self, content_id: str, brief: Brief) -> Path:
        return self._folder / xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode((content_id, brief, _planner_id())))


@cache
def _planner_id() -> tuple[str, ...]:
    """The engine's own source stands for its version, so an edited checkout never meets a stale plan."""
    source = xxhash.xxh3_128()
    for path in sorted(Path(session_group.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return source.hexdigest(), runtime.VERSION, onnx.__version__, np.__version__
