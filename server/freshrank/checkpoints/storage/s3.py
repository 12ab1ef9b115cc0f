"""A store in an S3-compatible bucket."""

import io
import random
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import obstore
from obstore.exceptions import BaseError, NotFoundError

from freshrank.checkpoints.errors import MissingError, StoreError
from freshrank.checkpoints.storage import s3_bucket
from freshrank.checkpoints.storage.local import TEMPORARY_PREFIX
from freshrank.checkpoints.storage.s3_bucket import Bucket, explained, http_status
from freshrank.checkpoints.storage.s3_listing import PAGE_KEYS, ListedView, Pages
from freshrank.checkpoints.storage.store import BLOCK_BYTES, Bytes, Stat, Store, View
from session_group.errors import SettingsError
from session_group.tensors import quote

_MAX_OBJECTS = 1_000_000
_MAX_PARTS = 9_000  # S3 allows 10,000
_PARALLEL_REQUESTS = 4
_FAILURES = (BaseError, OSError, ValueError)


class S3Store(Store):
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket, self._prefix, self._pages = bucket, prefix, Pages(bucket, prefix)
        self.name = prefix.rstrip("/").rpartition("/")[2] or bucket.name

    @classmethod
    def from_url(cls, url: str) -> "S3Store":
        bucket, *parts = url.partition("://")[2].split("/")
        if not bucket or not {".", ".."}.isdisjoint(parts):
            raise SettingsError(f"{quote(url)} is not of the form s3://bucket/prefix")
        return cls(Bucket(bucket, url), "".join(f"{part}/" for part in parts if part))

    def __str__(self) -> str:
        return f"s3://{self._bucket.name}/{self._prefix}".rstrip("/")

    def child(self, name: str) -> Store:
        return S3Store(self._bucket, f"{self._prefix}{name}/")

    def view(self) -> View:
        return self._joined({}, self._pages.after(""))

    def view_after(self, name: str, earlier: View) -> View:
        assert isinstance(earlier, ListedView)
        start = f"{name[:-1]}-"  # a little early, since SeaweedFS leaves out a folder that has the starting name
        pages = self._pages.after(start)
        with self._errors(""):
            first = next(pages, {})
        # Other files may fill any number of pages behind the versions. They are read only if the first has changed.
        last = max(first, default="")
        known = {key: stat for key, stat in earlier.objects.items() if start < key <= last}
        if len(first) >= PAGE_KEYS and last[: len(name)] > name and first == known:
            return earlier
        return self._joined({key: stat for key, stat in earlier.objects.items() if key <= start} | first, pages)

    def read(self, name: str, limit: int | None = None) -> bytes:
        if limit is None or limit > BLOCK_BYTES:
            data = io.BytesIO()
            data.writelines(self._blocks(name, limit))
            return data.getvalue()
        with self._errors(name):
            try:
                return bytes(self._bucket.client().get_range(self._prefix + name, start=0, end=limit))
            except BaseError as error:
                if (http_status(error) or 0) >= 500 or self._bucket.client().head(self._prefix + name)["size"]:
                    raise
                return b""  # no range of an empty object can be asked for

    def blocks(self, name: str) -> Iterator[Bytes]:
        return self._blocks(name, None)

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        self._require_exclusive_creation()
        return self._create(name, b"".join(parts))

    def scratch(self) -> None:
        return None

    def put_file(self, name: str, source: Path) -> None:
        with self._errors(name):
            size = source.stat().st_size
            part_bytes = max(BLOCK_BYTES, size // _MAX_PARTS)
            client = self._bucket.client(min(size, part_bytes * _PARALLEL_REQUESTS))
            client.put(self._prefix + name, source, chunk_size=part_bytes, max_concurrency=_PARALLEL_REQUESTS)

    def put_folder(self, name: str, source: Path, last: str) -> None:
        self._require_exclusive_creation()  # before a snapshot is uploaded in vain
        for path in sorted(source.iterdir(), key=lambda path: path.name == last):
            self.put_file(f"{name}/{path.name}", path)

    def delete(self, names: Iterable[str]) -> None:
        view = self.view()
        keys = [
            self._prefix + key
            for name in names
            for key in ([name] if view.stat(name) else [f"{name}/{inner}" for inner in view.files(name)])
        ]
        if keys:
            with suppress(MissingError), self._errors(""):
                self._bucket.client().delete(keys)

    def _joined(self, objects: dict[str, Stat], pages: Iterator[dict[str, Stat]]) -> View:
        with self._errors(""):
            for page in pages:
                objects |= page
                if len(objects) > _MAX_OBJECTS:
                    raise StoreError(f"{self} holds over {_MAX_OBJECTS} objects; name a narrower prefix")
        return ListedView(objects)

    def _blocks(self, name: str, limit: int | None) -> Iterator[Bytes]:
        """A small file takes one request. A large one comes in ranges, each with its own time limit and retries."""
        with self._errors(name):
            whole = self._bucket.client().get(key := self._prefix + name)
            if (size := whole.meta["size"]) <= BLOCK_BYTES:
                yield memoryview(whole.bytes())
                return
            del whole  # which ends that request
            size = min(size, limit or size)
            starts, client = range(0, size, BLOCK_BYTES), self._bucket.client(BLOCK_BYTES * _PARALLEL_REQUESTS)
            for first in range(0, len(starts), 2 * _PARALLEL_REQUESTS):
                window = starts[first : first + 2 * _PARALLEL_REQUESTS]
                blocks: dict[int, obstore.Bytes] = {}
                # obstore would join ranges that touch into one request, so every other block is asked for.
                for half in filter(None, (window[::2], window[1::2])):
                    ends = [min(size, start + BLOCK_BYTES) for start in half]
                    blocks.update(zip(half, client.get_ranges(key, starts=half, ends=ends, coalesce=0), strict=True))
                yield from (memoryview(blocks[start]) for start in window)

    def _require_exclusive_creation(self) -> None:
        """A store that ignores `If-None-Match` would let two publishers both write one version, and lose one."""
        if self._bucket.creates_exclusively:
            return
        probe = f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
        self._create(probe, b"first")
        try:
            if self._create(probe, b"second"):
                raise self._not_exclusive("it overwrote an object despite If-None-Match")
        finally:
            with suppress(*_FAILURES):  # a publisher may lack the right to delete, and compaction sweeps it
                self._bucket.client().delete(self._prefix + probe)
        self._bucket.creates_exclusively = True

    def _create(self, name: str, data: bytes) -> bool:
        """obstore repeats a request that the store turned away. This loop settles one whose outcome is in doubt.

        The object may have been stored although the reply was lost, or another's write may be under way (409).
        So after a failure the object is read back: it is ours, or another's, or absent and written again.
        """
        give_up_at, pause_s = None, s3_bucket.FIRST_BACKOFF_S
        while True:
            try:
                self._bucket.client(len(data)).put(self._prefix + name, data, mode="create", use_multipart=False)
                return True
            except NotImplementedError as error:
                raise self._not_exclusive("AWS_CONDITIONAL_PUT turns them off") from error
            except _FAILURES as error:
                failure, status = error, http_status(error) or 0
            if status == 501:
                raise self._not_exclusive("it answered 501 Not Implemented") from failure
            refused = (
                300 <= status < 500 and status not in (408, 409, 412, 429) and "RequestTimeout" not in str(failure)
            )
            if refused and give_up_at is None:
                raise StoreError(f"{self}/{name}: {explained(failure)}") from failure
            give_up_at = give_up_at or time.monotonic() + s3_bucket.RETRY_S
            try:
                return self._holds(name, data)
            except MissingError:
                if status == 412:  # taken, and pruned since
                    return False
                outcome = "it was not there afterwards"
            except StoreError:
                outcome = "it may have been stored even so; look at the history before publishing again"
            if time.monotonic() >= give_up_at:
                raise StoreError(f"{self}/{name}: {explained(failure)}; {outcome}") from failure
            time.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, s3_bucket.LONGEST_BACKOFF_S)

    def _holds(self, name: str, data: bytes) -> bool:
        offset = 0
        for block in self.blocks(name):
            if not data.startswith(block, offset):
                return False
            offset += len(block)
        return offset == len(data)

    def _not_exclusive(self, evidence: str) -> SettingsError:
        return SettingsError(
            f"cannot publish to {self}: the store lacks conditional writes ({evidence}), so two publishers could "
            "overwrite each other's version; use a store that has them, or publish to a folder and copy its files"
        )

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotFoundError) as error:
            raise MissingError(f"{self}/{name}: no such object") from error
        except _FAILURES as error:
            raise StoreError(f"{self}/{name}: {explained(error)}") from error
