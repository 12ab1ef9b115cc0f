"""Sends commands to Valkey or Redis, alone or as a cluster, in one pipelined round for each shard.

It uses redis-py's connections, and not its clients, which retry without regard to a deadline and cost several times as
much for each key. A shard that fails is marked down: calls that need it then fail at once, until a probe gets through.
"""

import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import hiredis
from redis import Connection, RedisError, ResponseError, exceptions
from redis.connection import parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from freshrank.config.remote_url import shown_url
from session_group.errors import RemoteError

__all__ = ["SLOTS", "Command", "Valkey", "command", "key_slot"]

PASSWORD_VARIABLE = "FRESHRANK_REMOTE_PASSWORD"
_PROBE_INTERVAL_S = 0.2
_Address: TypeAlias = tuple[str, int]
Command: TypeAlias = tuple[int, bytes]  # the slot of its keys, and its bytes


def command(key: bytes, *words: bytes | str | int) -> Command:
    """`key` says where it goes, and is among the `words` too."""
    return key_slot(key), hiredis.pack_command(words)


class Valkey:
    """Any thread may use it. It connects on first use, and finds out then whether the address is a cluster's."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.name, self._timeout_s = shown_url(url), timeout_s
        options: dict[str, Any] = {"password": os.environ.get(PASSWORD_VARIABLE, "").strip() or None}
        options |= parse_url(url)  # type: ignore[no-untyped-call]
        self._kind = options.pop("connection_class", Connection)
        self._seed: _Address = options.pop("host"), options.pop("port", 6379)
        self._options = options | {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s, "protocol": 2}
        self._owners: list[_Address | None] = []  # by slot
        self._nodes: list[_Address] = []
        self._idle: dict[_Address, deque[Connection]] = defaultdict(deque)
        self._down: dict[_Address | None, str] = {}  # with the reason; None stands for the slots that have no owner
        self._lock, self._probing, self._closed = threading.Lock(), False, False

    def shards(self) -> list[int]:
        """One slot of each."""
        return list({owner: slot for slot, owner in enumerate(self._topology()) if owner}.values())

    def is_cluster(self) -> bool:
        return bool(self._topology() and self._nodes)

    def may_evict(self) -> bool:
        """Whether a shard makes room by dropping keys that have no time to live."""
        replies = self.exchange([(slot, hiredis.pack_command(("INFO", "memory"))) for slot in self.shards()])
        return any(b"maxmemory_policy:allkeys" in info and b"\nmaxmemory:0\r" not in info for info in replies)

    def call(self, key: bytes, *words: bytes | str | int) -> Any:
        return self.exchange([command(key, *words)])[0]

    def exchange(self, commands: Sequence[Command], deadline: float = math.inf) -> list[Any]:
        """The replies, in order. Raises RemoteError. A command may be sent twice."""
        ends = min(deadline, time.monotonic() + self._timeout_s)
        replies, failures = self._round(commands, ends)
        if failures and not any(isinstance(error, exceptions.TimeoutError) for error in failures.values()):
            # Idle connections may have been closed by the other side, or slots may have moved.
            for address in failures:
                self._disconnect(address)
            if self._nodes and any(isinstance(error, ResponseError) for error in failures.values()):
                with suppress(RedisError):
                    self._discover(ends)
            replies, failures = self._round(commands, ends)
        reasons = [self._fail(address, error, in_time=ends < deadline) for address, error in failures.items()]
        if reasons:
            raise RemoteError(reasons[0])
        return replies

    def close(self) -> None:
        self._closed = True
        for address in list(self._idle):
            self._disconnect(address)

    def _topology(self) -> list[_Address | None]:
        if not self._owners:
            try:
                self._discover(time.monotonic() + self._timeout_s)
            except RedisError as error:
                raise RemoteError(self._describe(self._seed, error)) from None
        return self._owners

    def _discover(self, ends: float) -> None:
        """Asks the address that was given or, if that is down, another node of its cluster."""
        asked = sorted(dict.fromkeys([self._seed, *self._nodes]), key=self._down.__contains__)
        for address in asked:
            try:
                is_cluster = self._nodes or b"cluster_enabled:1" in self._ask(address, ends, "INFO", "cluster")
                ranges = self._ask(address, ends, "CLUSTER", "SLOTS") if is_cluster else []
                break
            except RedisError:
                if address == asked[-1]:
                    raise
        owners: list[_Address | None] = [None if is_cluster else address] * SLOTS
        nodes = {address: None} if is_cluster else {}
        for first, last, *holders in ranges:
            known = [((host or b"").decode() or address[0], port) for host, port, *_ in holders]
            owners[first : last + 1] = known[:1] * (last + 1 - first)
            nodes.update(dict.fromkeys(known))
        self._nodes, self._owners = list(nodes), owners

    def _ask(self, address: _Address, ends: float, *words: str) -> Any:
        connection = self._send(address, hiredis.pack_command(words))
        return self._receive(address, connection, 1, ends)[0]

    def _round(self, commands: Sequence[Command], ends: float) -> tuple[list[Any], dict[_Address, RedisError]]:
        owners, places = self._topology(), dict[_Address, list[int]]()
        for place, (slot, _) in enumerate(commands):
            if (address := owners[slot]) is None:
                self._mark_down(None, f"the remote store {self.name} has no node for some of its slots")
            if reason := self._down.get(address):
                raise RemoteError(reason)
            places.setdefault(address or self._seed, []).append(place)
        if time.monotonic() >= ends:
            raise RemoteError(f"no time is left to ask the remote store {self.name}")
        replies, failures, sent = list[Any]([None] * len(commands)), dict[_Address, RedisError](), []
        for address, own in places.items():
            try:
                sent.append((address, self._send(address, b"".join([commands[place][1] for place in own]))))
            except RedisError as error:
                failures[address] = error
        for address, connection in sent:
            try:
                own = places[address]
                for place, reply in zip(own, self._receive(address, connection, len(own), ends), strict=True):
                    replies[place] = reply
            except RedisError as error:
                failures[address] = error
        return replies, failures

    def _send(self, address: _Address, data: bytes) -> Connection:
        try:
            connection = self._idle[address].pop()
        except IndexError:
            connection = self._kind(host=address[0], port=address[1], **self._options)
        connection.send_packed_command([data], check_health=False)  # type: ignore[no-untyped-call]
        return connection

    def _receive(self, address: _Address, connection: Connection, count: int, ends: float) -> list[Any]:
        try:
            replies = [connection.read_response(timeout=max(1e-3, ends - time.monotonic())) for _ in range(count)]
        except BaseException:
            connection.disconnect()  # type: ignore[no-untyped-call]
            raise
        self._idle[address].append(connection)
        return replies

    def _fail(self, address: _Address, error: RedisError, in_time: bool) -> str:
        """A caller's short deadline says nothing about the shard, and nor does a refusal to write."""
        if isinstance(error, exceptions.TimeoutError) and not in_time:
            return f"the remote store {self.name} did not answer before the request's deadline"
        reason = self._describe(address, error)
        if not isinstance(error, exceptions.OutOfMemoryError):
            self._mark_down(address, reason)
        return reason

    def _describe(self, address: _Address, error: RedisError) -> str:
        node = f" (node {address[0]}:{address[1]})" if self._nodes else ""
        if isinstance(error, exceptions.TimeoutError):
            hint = "; does that port speak TLS?" * (self.name.startswith("rediss") and not self._owners)
            return f"the remote store {self.name}{node} did not answer within {self._timeout_s:g} s{hint}"
        if isinstance(error, exceptions.OutOfMemoryError):
            return f"the remote store {self.name}{node} is full; raise its maxmemory, or add shards"
        if isinstance(error, exceptions.AuthenticationError):
            return f"the remote store {self.name}{node} wants another password; set {PASSWORD_VARIABLE}"
        return f"the remote store {self.name}{node} failed: {str(error)[:300]}"

    def _mark_down(self, address: _Address | None, reason: str) -> None:
        with self._lock:
            self._down[address] = reason
            if not self._probing:
                self._probing = True
                threading.Thread(target=self._probe, name="remote-probe", daemon=True).start()

    def _probe(self) -> None:
        while True:
            time.sleep(_PROBE_INTERVAL_S)
            with suppress(RedisError):
                if self._nodes:
                    self._discover(time.monotonic() + self._timeout_s)
            for address in list(self._down):
                with suppress(RedisError):
                    if address not in self._owners or (
                        address and self._ask(address, time.monotonic() + self._timeout_s, "PING")
                    ):
                        del self._down[address]
            with self._lock:
                if self._closed or not self._down:
                    self._probing = False
                    return

    def _disconnect(self, address: _Address) -> None:
        with suppress(IndexError):
            while True:
                self._idle[address].pop().disconnect()  # type: ignore[no-untyped-call]
