"""The connections of one client, and the choice among them. It does no I/O: a channel connects on its first call."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any

from freshrank_client._errors import ClientError

# An address that failed a call is passed over for this long, while there is another.
SHUN_S = 0.5
# gRPC looks a name up again only when a connection breaks, so without renewal a new replica would get no calls.
RENEW_AFTER_S = 60.0


class Connection:
    """One channel. For a name with several addresses it holds a socket to each, and takes them in turn."""

    __slots__ = ("address", "busy", "channel", "methods", "renew_at", "streams")

    def __init__(self, address: str) -> None:
        self.address = address
        self.busy = 0
        self.channel: Any = None
        self.methods: dict[str, Any] = {}
        self.renew_at = 0.0
        self.streams: deque[Any] | None = None  # None until a prediction has shown that the channel works


class Pool:
    """Any thread may use it. Each `take` is followed by one `give_back`."""

    def __init__(self, addresses: Sequence[str], per_address: int, open_channel: Callable[[str], Any]) -> None:
        self.addresses = addresses
        self.retired: list[Connection] = []  # renewed, and waiting for their last calls to end
        self._open_channel = open_channel
        self._connections = [Connection(address) for _ in range(per_address) for address in addresses]
        self._shunned_until = dict.fromkeys(addresses, 0.0)
        # Clients that start together must not all begin at the first replica.
        self._turn = random.randrange(len(self._connections))
        self._lock = threading.Lock()

    def take(self, tried: Container[str]) -> Connection:
        """The least busy connection, by preference to an address that has failed neither this call nor a recent one."""
        now = time.monotonic()
        with self._lock:
            connections = self._connections
            if not connections:
                raise ClientError("the client is closed")
            place, best = 0, None
            for step in range(1, len(connections) + 1):
                index = (self._turn + step) % len(connections)
                one = connections[index]
                cost = (one.address in tried, self._shunned_until[one.address] > now, one.busy)
                if best is None or cost < best:
                    place, best = index, cost
                    if not any(cost):
                        break
            self._turn = place
            chosen = connections[place]
            if chosen.renew_at <= now:
                if chosen.channel is not None:
                    self.retired.append(chosen)
                    chosen = connections[place] = Connection(chosen.address)
                chosen.channel = self._open_channel(chosen.address)
                chosen.renew_at = now + RENEW_AFTER_S * random.uniform(0.75, 1.25)
            chosen.busy += 1
            return chosen

    def give_back(self, connection: Connection) -> None:
        with self._lock:
            connection.busy -= 1

    def shun(self, address: str) -> None:
        self._shunned_until[address] = time.monotonic() + SHUN_S

    def take_finished(self) -> list[Connection]:
        """Retired connections with no call left, for the caller to close."""
        with self._lock:
            finished = [one for one in self.retired if not one.busy]
            self.retired = [one for one in self.retired if one.busy]
        return finished

    def take_all(self) -> list[Connection]:
        """Every open connection, for the caller to close. The pool gives out no more."""
        with self._lock:
            connections, self._connections, self.retired = self._connections + self.retired, [], []
        return [one for one in connections if one.channel is not None]
