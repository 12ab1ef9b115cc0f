"""A store in an S3-compatible bucket, configured by the usual `AWS_*` variables."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError, PreconditionError

from freshrank.checkpoints.errors import MissingError, StoreError
from freshrank.checkpoints.storage.store import BLOCK_BYTES, Bytes, Stat, Store, View
from session_group.errors import SettingsError
from session_group.tensors import quote

_INSTANCE_CREDENTIALS = "FRESHRANK_S3_INSTANCE_CREDENTIALS"
_MAX_OBJECTS = 1_000_000
_MAX_PARTS = 9_000  # S3 allows 10,000
_FIXES = {
    "AccessDenied": "check what these credentials may do in the bucket",
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "NoSuchBucket": "create the bucket, or check its name and AWS_ENDPOINT_URL",
}


class S3Store(Store):
    def __init__(self, client: obstore.store.S3Store, bucket: str, prefix: str) -> None:
        self._client, self._bucket, self._prefix = client, bucket, prefix
        self.name = prefix.rstrip("/").rpartition("/")[2] or bucket

    @classmethod
    def from_url(cls, url: str) -> "S3Store":
        bucket, *parts = url.partition("://")[2].split("/")
        if not bucket or not {".", ".."}.isdisjoint(parts):
            raise SettingsError(f"{quote(url)} is not of the form s3://bucket/prefix")
        if not _has_credentials():
            raise SettingsError(
                f"no credentials for {quote(url)}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                f"AWS_SKIP_SIGNATURE=true for a public bucket, or {_INSTANCE_CREDENTIALS}=true for the machine's role"
            )
        endpoint = next(filter(None, map(os.getenv, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))), "")
        if endpoint and not endpoint.lower().startswith(("http://", "https://")):
            raise SettingsError(f"the S3 endpoint {quote(endpoint)} must start with http:// or https://")
        try:
            client = obstore.store.S3Store(
                bucket,
                config={"endpoint": endpoint.rstrip("/")} if endpoint else {},
                client_options={
                    "allow_http": endpoint.lower().startswith("http://"),
                    "connect_timeout": timedelta(seconds=5),
                    "timeout": timedelta(seconds=60),
                },
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=10),
                    "backoff": {
                        "init_backoff": timedelta(milliseconds=50),
                        "max_backoff": timedelta(milliseconds=500),
                        "base": 2,
                    },
                },
            )
        except (BaseError, ValueError) as error:
            raise SettingsError(f"cannot open {quote(url)}: {_first_line(error)}") from error
        return cls(client, bucket, "".join(f"{part}/" for part in parts if part))

    def __str__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}".rstrip("/")

    def child(self, name: str) -> Store:
        return S3Store(self._client, self._bucket, f"{self._prefix}{name}/")

    def view(self) -> View:
        return _ListedView(self._list(""))

    def read(self, name: str, limit: int | None = None) -> bytes:
        with self._errors(name):
            if limit is None:
                return bytes(self._client.get(self._prefix + name).bytes())
            try:
                return bytes(self._client.get_range(self._prefix + name, start=0, end=limit))
            except BaseError:
                if self._client.head(self._prefix + name)["size"]:
                    raise
                return b""  # no range of an empty object can be asked for

    def blocks(self, name: str) -> Iterator[Bytes]:
        # One request a block, so that the time limit of a request does not limit the size of a file.
        with self._errors(name):
            size = self._client.head(key := self._prefix + name)["size"]
            for start in range(0, size, BLOCK_BYTES):
                yield memoryview(self._client.get_range(key, start=start, end=min(size, start + BLOCK_BYTES)))

    def create(self, name: str, parts: Sequence[Bytes]) -> bool:
        data = b"".join(parts)
        with self._errors(name):
            try:
                self._client.put(self._prefix + name, data, mode="create", use_multipart=False)
            except (AlreadyExistsError, PreconditionError):
                return self.read(name, len(data) + 1) == data  # a retry meets its own first attempt
        return True

    def scratch(self) -> None:
        return None

    def put_folder(self, name: str, source: Path, last: str) -> None:
        for path in sorted(source.iterdir(), key=lambda path: path.name == last):
            with self._errors(f"{name}/{path.name}"):
                part_bytes = max(BLOCK_BYTES, path.stat().st_size // _MAX_PARTS)
                self._client.put(f"{self._prefix}{name}/{path.name}", path, chunk_size=part_bytes, max_concurrency=4)

    def delete(self, names: Iterable[str]) -> None:
        view = self.view()
        keys = [
            self._prefix + key
            for name in names
            for key in ([name] if view.stat(name) else [f"{name}/{inner}" for inner in view.files(name)])
        ]
        if keys:
            with suppress(MissingError), self._errors(""):
                self._client.delete(keys)

    def _list(self, folder: str) -> dict[str, Stat]:
        found = {}
        with self._errors(folder):
            for page in self._client.list(self._prefix + folder or None, chunk_size=1000):
                for entry in page:
                    stat = Stat(entry["size"], entry["last_modified"].timestamp(), entry["e_tag"] or "")
                    found[entry["path"].removeprefix(self._prefix)] = stat
                if len(found) > _MAX_OBJECTS:
                    raise StoreError(f"{self} holds over {_MAX_OBJECTS} objects; name a narrower prefix")
        return found

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotFoundError) as error:
            raise MissingError(f"{self}/{name}: no such object") from error
        except (BaseError, OSError, ValueError) as error:
            raise StoreError(f"{self}/{name}: {_explained(error)}") from error


class _ListedView:
    def __init__(self, objects: dict[str, Stat]) -> None:
        self._objects = objects
        self._folders: dict[str, set[str]] = defaultdict(set)
        for key in objects:
            while key:
                key, _, name = key.rpartition("/")
                self._folders[key].add(name)

    def names(self, folder: str = "") -> list[str]:
        return sorted(self._folders.get(folder, ()))

    def stat(self, name: str) -> Stat | None:
        return None if name in self._folders else self._objects.get(name)

    def files(self, folder: str) -> dict[str, Stat]:
        files = {}
        for name in self.names(folder):
            if name and not name.startswith("."):
                if found := self.stat(f"{folder}/{name}"):
                    files[name] = found
                else:
                    files.update((f"{name}/{inner}", stat) for inner, stat in self.files(f"{folder}/{name}").items())
        return files


def _has_credentials() -> bool:
    """Without any of these, the client would ask the cloud's metadata address."""
    sources = (
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    )
    switches = (os.getenv(name, "").lower() for name in ("AWS_SKIP_SIGNATURE", _INSTANCE_CREDENTIALS))
    return any(all(map(os.getenv, names)) for names in sources) or not {"1", "true", "yes", "on"}.isdisjoint(switches)


def _explained(error: Exception) -> str:
    """The store's own code for the fault, in place of the document that carries it."""
    if not (found := re.search(r"<Code>(\w{1,64})</Code>", str(error))):
        return _first_line(error)
    return f"the store answered {found[1]}" + (f"; {_FIXES[found[1]]}" if found[1] in _FIXES else "")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0].replace("\n", " ")[:500]
