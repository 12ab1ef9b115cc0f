"""Lists the objects under a prefix, and shows them as folders."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from obstore.exceptions import InvalidPathError

from freshrank.checkpoints.errors import StoreError
from freshrank.checkpoints.storage.s3_bucket import CONNECT_S, INSTANCE_CREDENTIALS, REQUEST_S, Bucket, is_switched_on
from freshrank.checkpoints.storage.store import Stat
from session_group.tensors import quote

PAGE_KEYS = 1000
_NOT_A_PATH = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")  # an empty, `.` or `..` part, or a control character
# botocore must look only where obstore does. A profile could name other keys, a program to run or the metadata address.
_PINNED = {"profile": None, "config_file": os.devnull, "credentials_file": os.devnull, "defaults_mode": "legacy"}
_CREDENTIAL_SOURCES = {"env", "assume-role-with-web-identity", "container-role"}
_log = logging.getLogger(__name__)


class Pages:
    """S3 allows any key, such as `logs//a`, but obstore fails a whole page that holds one which is no file path.

    Once that has happened under a prefix, the slower botocore lists it instead, and such keys are passed over.
    """

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket, self._prefix = bucket, prefix
        self._has_other_keys = self._warned = False

    def after(self, name: str) -> Iterator[dict[str, Stat]]:
        """The objects whose names sort after `name`, a request at a time."""
        if not self._has_other_keys:
            offset = self._prefix + name if name else None
            try:
                for page in self._bucket.client().list(self._prefix or None, offset=offset, chunk_size=PAGE_KEYS):
                    yield dict(
                        self._entry(one["path"], one["size"], one["last_modified"], one["e_tag"]) for one in page
                    )
                return
            except InvalidPathError:
                self._has_other_keys = True
        yield from self._passing_over(name)

    def _passing_over(self, name: str) -> Iterator[dict[str, Stat]]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            paginator = self._botocore.get_paginator("list_objects_v2")
            start = {"StartAfter": self._prefix + name} if name else {}
            for page in paginator.paginate(Bucket=self._bucket.name, Prefix=self._prefix, **start):
                usable = (one for one in page.get("Contents", ()) if self._is_usable(one["Key"]))
                yield dict(self._entry(one["Key"], one["Size"], one["LastModified"], one.get("ETag")) for one in usable)
        except (BotoCoreError, ClientError) as error:
            raise StoreError(f"s3://{self._bucket.name}/{self._prefix}: {error}") from error

    def _entry(self, key: str, size: int, modified: Any, tag: str | None) -> tuple[str, Stat]:
        return key.removesuffix("/").removeprefix(self._prefix), Stat(size, modified.timestamp(), tag or "")

    def _is_usable(self, key: str) -> bool:
        if not _NOT_A_PATH.search(key.removesuffix("/")):  # one slash at the end marks a folder
            return True
        if not self._warned:
            _log.warning("keys that are not file paths, such as %s, are passed over", quote(key))
            self._warned = True
        return False

    @cached_property
    def _botocore(self) -> Any:
        import botocore.config
        import botocore.session

        config = botocore.config.Config(
            signature_version=botocore.UNSIGNED if is_switched_on("AWS_SKIP_SIGNATURE") else None,
            s3={"addressing_style": "path"} if self._bucket.endpoint else None,
            connect_timeout=CONNECT_S,
            read_timeout=REQUEST_S,
            retries={"mode": "standard", "total_max_attempts": 5},
        )
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
        session = botocore.session.Session({name: (None, None, value, None) for name, value in _PINNED.items()})
        allowed = _CREDENTIAL_SOURCES | ({"iam-role"} if is_switched_on(INSTANCE_CREDENTIALS) else set())
        chain = session.get_component("credential_provider")
        chain.providers = [provider for provider in chain.providers if provider.METHOD in allowed]
        return session.create_client("s3", region, endpoint_url=self._bucket.endpoint or None, config=config)


class ListedView:
    def __init__(self, objects: dict[str, Stat]) -> None:
        self.objects = objects
        self._folders: dict[str, set[str]] = defaultdict(set)
        for key in objects:
            while key:
                key, _, name = key.rpartition("/")
                self._folders[key].add(name)

    def names(self, folder: str = "") -> list[str]:
        return sorted(self._folders.get(folder, ()))

    def stat(self, name: str) -> Stat | None:
        return None if name in self._folders else self.objects.get(name)

    def files(self, folder: str) -> dict[str, Stat]:
        files = {}
        for name in self.names(folder):
            if name and not name.startswith("."):
                if found := self.stat(f"{folder}/{name}"):
                    files[name] = found
                else:
                    files.update((f"{name}/{inner}", stat) for inner, stat in self.files(f"{folder}/{name}").items())
        return files
