"""One namespace in the store: its keys, how replicas read it, and how `freshrank sync` writes it.

Values are dealt to *partitions*, each of which lies in one slot of a cluster and has a *marker*. Every read gets the
marker in the same command, and every write replaces it in the same script, only if it is as the writer left it. A store
loses writes from the end, so a marker is never ahead of its partition's values.
"""

import secrets
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import json

from freshrank.remote.valkey import SLOTS, Command, Valkey, command, key_slot
from session_group import native
from session_group.errors import RemoteError
from session_group.native import BYTES, READ_BYTES, READ_VECTOR, VECTOR, kernel
from session_group.tensors import Array

NOT_FILLED = -1
LEASE_S = 15
_PARTITIONS_A_SHARD, _MAX_PARTITIONS = 4, 1024
_MARKER = struct.Struct("<qqq8s")
_NAME_DIGITS = 12  # in hex: 4 for the space and 8 for the row or the bucket
_WRITTEN_AT_ONCE = 2000  # Lua can unpack 8,000 values, and the store serves nobody else meanwhile
_SCRIPT = b"""if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('MSET', KEYS[1], unpack(ARGV, 2))
return 1"""
# It deletes first, since a store that is full then lets it go on.
_LEASE = b"""redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
redis.call('SADD', KEYS[2], KEYS[1]) redis.call('EXPIRE', KEYS[2], ARGV[2])"""


class LostWritesError(RemoteError):
    """A partition is not as its writer left it."""


class Marker(NamedTuple):
    base: int  # the partition has every value of this version, or of `target` where that differs
    target: int
    filled: int = 0  # how far a fill has come
    token: bytes = bytes(8)  # differs for each write


def choose_partitions(valkey: Valkey) -> tuple[str, ...]:
    """Hash tags whose slots are evenly spread over a cluster."""
    if not valkey.is_cluster():
        return ("0000",)
    count = min(_PARTITIONS_A_SHARD * len(valkey.shards()), _MAX_PARTITIONS)
    tags = {key_slot(b"%04x" % number): f"{number:04x}" for number in range(2**16)}
    slots = np.array(sorted(tags))
    return tuple(tags[slot] for slot in slots[slots.searchsorted((np.arange(count) + 0.5) * SLOTS / count)].tolist())


class Namespace:
    """Any thread may read through it. `lost` collects the partitions in which a read found a value missing."""

    def __init__(self, valkey: Valkey, name: str, partitions: tuple[str, ...]) -> None:
        self.valkey, self.name, self.lost = valkey, name, set[int]()
        self.store_name = valkey.name
        starts = [f"freshrank:{name}{{{tag}}}".encode() for tag in partitions]
        self._markers = [start + b"base" for start in starts]
        self._slots = list(map(key_slot, starts))
        self._packed_markers = list(map(_bulk, self._markers))
        keys = b"".join([_bulk(start + bytes(_NAME_DIGITS)) for start in starts])
        self._packed_keys, self._key_bytes = np.frombuffer(keys, np.uint8), len(keys) // len(starts)
        self._leases, self._lost = starts[0] + b"leases", starts[0] + b"lost"
        self._written: dict[int, bytes] = {}  # each marker, as this writer last saw or left it

    def get(self, spaces: Array, numbers: Array, floor: int, deadline: float) -> tuple[Array, list[bytes]]:
        order, keys, spans = self._dealt(spaces, numbers)
        commands = [
            (
                self._slots[n],
                b"*%d\r\n$4\r\nMGET\r\n%b%b" % (stop - start + 2, self._packed_markers[n], keys[start:stop].tobytes()),
            )
            for n, start, stop in spans
        ]
        values: list[bytes] = []
        for (partition, _, _), reply in zip(spans, self.valkey.exchange(commands, deadline), strict=True):
            base = marker.base if (marker := _decoded(reply[0])) else NOT_FILLED
            if base == NOT_FILLED or not all(reply):
                self.lost.update([partition] if base != NOT_FILLED else [])
                raise RemoteError(
                    f"the remote store {self.valkey.name} has lost rows, as by an eviction or a flush; "
                    "`freshrank sync` writes them again"
                )
            if base < floor:
                raise RemoteError(
                    f"the remote store {self.valkey.name} has fallen back from version {floor} to {base}, as by a "
                    "failover; `freshrank sync` brings it forward"
                )
            values += reply[1:]
        return order, values

    def markers(self) -> list[Marker | None]:
        """Later writes succeed only while they stay as they are now, but for those writes."""
        found = self.valkey.exchange([command(key, "GET", key) for key in self._markers])
        self._written = {partition: data or b"" for partition, data in enumerate(found)}
        return list(map(_decoded, found))

    def write(self, markers: Mapping[int, Marker], space: int, numbers: Array, values: Array | list[bytes]) -> None:
        """Writes those values that belong to the partitions in `markers`. Rows come as a matrix of bytes."""
        order, keys, spans = self._dealt(np.full(len(numbers), space), np.ascontiguousarray(numbers))
        if isinstance(values, list):
            ordered = [values[place] for place in order.tolist()]
            pairs = [key.tobytes() + _bulk(value) for key, value in zip(keys, ordered, strict=True)]
        else:
            head, tail = (np.frombuffer(text, np.uint8) for text in (b"$%d\r\n" % values.shape[1], b"\r\n"))
            parts = keys, head, values[order], tail
            matrix = np.concatenate([np.broadcast_to(part, (len(keys), part.shape[-1])) for part in parts], axis=1)
        commands = []
        for partition, first, end in spans:
            for start in range(first, end, _WRITTEN_AT_ONCE) if partition in markers else ():
                stop = min(end, start + _WRITTEN_AT_ONCE)
                data = b"".join(pairs[start:stop]) if isinstance(values, list) else matrix[start:stop].tobytes()
                commands.append(self._guarded(partition, markers[partition], stop - start, data))
        self._run(commands)

    def mark(self, markers: Mapping[int, Marker]) -> None:
        self._run([self._guarded(partition, marker, 0, b"") for partition, marker in markers.items()])

    def lease(self, replica: str, versions: Mapping[int, str]) -> None:
        """Keeps the base from passing these versions for `LEASE_S`, or ends the lease if there are none.

        Each comes with its content id, or with an empty text.
        """
        key, lost = self._leases + b":" + replica.encode(), list(self.lost)
        commands = [command(key, "DEL", key)]
        if versions:
            commands = [command(key, "EVAL", _LEASE, 2, key, self._leases, json.encode(versions), LEASE_S)]
        self.valkey.exchange(commands + [command(key, "SADD", self._lost, partition) for partition in lost])
        self.lost.difference_update(lost)

    def leased(self) -> set[tuple[int, str]]:
        """The versions that live replicas hold, as they gave them."""
        keys = self.valkey.call(self._leases, "SMEMBERS", self._leases)
        leases = dict(zip(keys, self.valkey.call(self._leases, "MGET", *keys) if keys else (), strict=True))
        if ended := [key for key, versions in leases.items() if versions is None]:
            self.valkey.call(self._leases, "SREM", self._leases, *ended)
        return {one for text in leases.values() if text for one in json.decode(text, type=dict[int, str]).items()}

    def reported_lost(self) -> set[int]:
        return self.lost | set(map(int, self.valkey.call(self._lost, "SMEMBERS", self._lost)))

    def forget_lost(self, partitions: Collection[int]) -> None:
        self.lost.difference_update(partitions)
        self.valkey.call(self._lost, "SREM", self._lost, *partitions)

    def remove(self) -> None:
        self.valkey.exchange([command(key, "DEL", key) for key in self._markers])
        for slot in self.valkey.shards():
            for keys in self._scan(slot):
                by_slot: dict[int, list[bytes]] = {}
                for key in keys:
                    by_slot.setdefault(key_slot(key), []).append(key)
                self.valkey.exchange([command(own[0], "UNLINK", *own) for own in by_slot.values()])

    def _scan(self, slot: int) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            _, packed = command(b"", "SCAN", cursor or 0, "MATCH", f"freshrank:{self.name}{{*", "COUNT", 4096)
            [(cursor, keys)] = self.valkey.exchange([(slot, packed)])
            yield keys

    def _dealt(self, spaces: Array, numbers: Array) -> tuple[Array, Array, list[tuple[int, int, int]]]:
        """An order that goes by partition, the packed keys in that order, and each partition's range of them."""
        order, ends = np.empty(len(numbers), np.int64), np.zeros(len(self._slots), np.int64)
        keys = np.empty(len(numbers) * self._key_bytes, np.uint8)
        _deal(spaces, numbers, self._packed_keys, order, ends, keys)
        bounds = [0, *ends.tolist()]
        spans = [(n, start, stop) for n, (start, stop) in enumerate(pairwise(bounds)) if start < stop]
        return order, keys.reshape(-1, self._key_bytes), spans

    def _guarded(self, partition: int, marker: Marker, count: int, pairs: bytes) -> Command:
        before, after = self._written[partition], _MARKER.pack(*marker._replace(token=secrets.token_bytes(8)))
        self._written[partition] = after
        words = map(_bulk, (b"EVAL", _SCRIPT, b"1", self._markers[partition], before, after))
        return self._slots[partition], b"".join([b"*%d\r\n" % (6 + 2 * count), *words, pairs])

    def _run(self, commands: Iterable[Command]) -> None:
        if not all(self.valkey.exchange(list(commands))):
            raise LostWritesError(f"the remote store {self.valkey.name} has lost writes, or has another writer")


@kernel(READ_VECTOR, READ_VECTOR, READ_BYTES, VECTOR, VECTOR, BYTES, release_gil=False)
def _deal(spaces: Array, numbers: Array, blank_keys: Array, order: Array, ends: Array, keys: Array) -> None:
    """A counting sort by partition. `blank_keys` has a packed key of each, with room for the digits."""
    size, start = len(blank_keys) // len(ends), 0
    for i in range(len(numbers)):
        ends[(spaces[i] + numbers[i]) % len(ends)] += 1
    for partition in range(len(ends)):
        ends[partition], start = start, start + ends[partition]
    for i in range(len(numbers)):
        partition, code = (spaces[i] + numbers[i]) % len(ends), spaces[i] << 32 | numbers[i]
        place = ends[partition]
        order[place], ends[partition] = i, place + 1
        native.copy(native.address(keys) + place * size, native.address(blank_keys) + partition * size, size)
        for digit in range(_NAME_DIGITS):
            value = (code >> 4 * digit) & 15
            keys[(place + 1) * size - 3 - digit] = value + (48 if value < 10 else 87)


def _bulk(word: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(word), word)


def _decoded(data: bytes | None) -> Marker | None:
    return Marker(*_MARKER.unpack(data)) if data and len(data) == _MARKER.size else None
