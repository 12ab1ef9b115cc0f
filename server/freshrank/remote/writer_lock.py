"""Lets one `freshrank sync` at a time write a model's folder to a store."""

import secrets
import threading
import time
from contextlib import suppress
from typing import Self

from freshrank.checkpoints.errors import ConflictError
from freshrank.checkpoints.format.remote import REMOTE
from freshrank.checkpoints.storage.store import Store
from freshrank.remote.valkey import Valkey
from session_group.errors import RemoteError

_FOLDER_ID = "id.txt"
_HELD_MS, _RENEWED_S = 5000, 0.5
_DROP_IF_OURS = "if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end redis.call('DEL', KEYS[1])"
# A store that is full lets a script go on once it has deleted, so the writer that could make room still gets the lock.
_TAKE = f"{_DROP_IF_OURS} redis.call('SET', KEYS[1], ARGV[1], 'PX', {_HELD_MS}) return 1"
_RELEASE = f"{_DROP_IF_OURS} return 1"


class WriterLock:
    """It only makes the refusal early and clear. A writer that has lost it is stopped by the markers and records."""

    def __init__(self, valkey: Valkey, store: Store) -> None:
        records = store.child(REMOTE)
        records.create(_FOLDER_ID, [secrets.token_hex(8).encode()])  # unless it has one
        self._valkey, self._key = valkey, b"freshrank:writer:" + records.read(_FOLDER_ID, 64)
        self._token, self._stop = secrets.token_hex(8), threading.Event()
        self._refusal = f"another `freshrank sync` is writing {store} to {valkey.name}; stop that one first"
        self._thread = threading.Thread(target=self._renew, name="writer-lock", daemon=True)

    def __enter__(self) -> Self:
        """Waits for the lock of a writer that was killed, which unlike a live one's is not renewed."""
        left_ms = _HELD_MS
        while not self._run(_TAKE):
            if left_ms < (left_ms := self._valkey.call(self._key, "PTTL", self._key)):
                raise ConflictError(self._refusal)
            time.sleep(0.1)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        with suppress(RemoteError):
            self._run(_RELEASE)

    def confirm(self) -> None:
        if not self._run(_TAKE):
            raise ConflictError(self._refusal)

    def _renew(self) -> None:
        while not self._stop.wait(_RENEWED_S):
            with suppress(RemoteError):
                self._run(_TAKE)

    def _run(self, script: str) -> bool:
        return bool(self._valkey.call(self._key, "EVAL", script, 1, self._key, self._token))
