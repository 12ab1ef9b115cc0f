"""The connections of one client, and the choice among them. It never blocks: names are looked up on a thread."""

import math
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from freshrank_client._errors import ClientError
from freshrank_client._lookup import look_up, may_have_several
from freshrank_client._targets import MAX_TARGETS

# An address that failed a call is passed over for this long, while there is another.
SHUN_S = 0.5
# Names are looked up, and other targets' connections renewed, this often. Otherwise a new replica would get no calls.
RENEW_AFTER_S = 60.0
_LOOK_UP_AT_MOST_S = 1.0  # however often calls fail


class Connection:
    """One channel, to a target as it was given or to one of the addresses behind it."""

    __slots__ = ("address", "busy", "channel", "methods", "renew_at", "streams", "target")

    def __init__(self, target: str, address: str) -> None:
        self.target, self.address = target, address
        self.busy = 0
        self.channel: Any = None
        self.methods: dict[str, Any] = {}
        self.renew_at = 0.0
        self.streams: deque[Any] | None = None  # None until a prediction has shown that the channel works


class Cost(NamedTuple):
    """The reasons not to choose a connection, gravest first."""

    unconnected: bool  # it leads to one address behind a name, which has not answered
    fallback: bool  # it leads to a name whose addresses have connections of their own
    tried: bool
    shunned: bool
    busy: int


class Pool:
    """Any thread may use it. Each `take` is followed by one `give_back`.

    A name is left to gRPC until it is known to have several addresses. Then each is a replica, as in a list, and
    the name itself is used only while none of them is connected.
    """

    def __init__(
        self,
        targets: Sequence[str],
        per_address: int,
        open_channel: Callable[[str, str], Any],
        is_connected: Callable[[Any], bool],
    ) -> None:
        self.retired: list[Connection] = []  # replaced, and waiting for their last calls to end
        self._per_address, self._open_channel, self._is_connected = per_address, open_channel, is_connected
        self._targets, self._names = targets, list(filter(may_have_several, targets))
        self._connections = [Connection(target, target) for _ in range(per_address) for target in targets]
        self._behind: dict[str, list[str]] = {}  # the addresses of each name that has had several
        self._found: dict[str, list[str]] = {}  # lookups still to be acted on, where an event loop may be needed
        self._looked_up_at, self._look_up_at = 0.0, 0.0 if self._names else math.inf
        self._shunned_until: dict[str, float] = {}
        # Clients that start together must not all begin at the first replica.
        self._turn = random.randrange(len(self._connections))
        self._lock = threading.Lock()

    @property
    def replicas(self) -> int:
        return sum(len(self._behind.get(target, [target])) for target in self._targets)

    def take(self, tried: Container[str]) -> Connection:
        """The least busy connection, by preference to an address that has failed neither this call nor a recent one."""
        now = time.monotonic()
        with self._lock:
            if not self._connections:
                raise ClientError("the client is closed")
            if self._look_up_at <= now:
                self._looked_up_at = self._look_up_at = math.inf
                threading.Thread(target=self._look_up, name="freshrank-lookup", daemon=True).start()
            while self._found:
                self._set_addresses(*self._found.popitem())
            self._turn, _ = self._cheapest(tried, now)
            chosen = self._connections[self._turn]
            if chosen.renew_at <= now:
                if chosen.channel is not None:
                    self.retired.append(chosen)
                    chosen = self._connections[self._turn] = Connection(chosen.target, chosen.address)
                chosen.channel = self._open_channel(chosen.target, chosen.address)
                chosen.renew_at = now + RENEW_AFTER_S * random.uniform(0.75, 1.25)
            chosen.busy += 1
            return chosen

    def next_cost(self, tried: Container[str]) -> Cost:
        """What speaks against the connection that a retry would take."""
        with self._lock:
            return self._cheapest(tried, time.monotonic())[1]

    def give_back(self, connection: Connection) -> None:
        with self._lock:
            connection.busy -= 1

    def shun(self, address: str) -> None:
        with self._lock:
            self._shunned_until[address] = time.monotonic() + SHUN_S
            if self._names:
                self._look_up_at = min(self._look_up_at, self._looked_up_at + _LOOK_UP_AT_MOST_S)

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

    def _cheapest(self, tried: Container[str], now: float) -> tuple[int, Cost]:
        connections, place, best = self._connections, 0, Cost(True, True, True, True, 0)
        for step in range(1, len(connections) + 1):
            one = connections[index := (self._turn + step) % len(connections)]
            cost = Cost(
                one.address != one.target and not self._is_connected(one.channel),
                one.address in self._behind,
                one.address in tried,
                self._shunned_until.get(one.address, 0) > now,
                one.busy,
            )
            if cost < best:
                place, best = index, cost
                if not any(cost):
                    break
        return place, best

    def _look_up(self) -> None:
        found = {name: look_up(name)[:MAX_TARGETS] for name in self._names}
        with self._lock:
            self._found, self._looked_up_at = found, time.monotonic()
            self._look_up_at = self._looked_up_at + RENEW_AFTER_S

    def _set_addresses(self, name: str, addresses: list[str]) -> None:
        # One IPv4 address and one IPv6 are one replica. After a failed lookup the known ones are kept.
        most = max(Counter(address.partition(":")[0] for address in addresses).values(), default=0)
        if most < (1 if name in self._behind else 2):
            return
        known, self._behind[name] = self._behind.get(name, []), addresses
        for address in set(known).difference(addresses):
            self._shunned_until.pop(address, None)
            gone = [one for one in self._connections if (one.target, one.address) == (name, address)]
            self._connections = [one for one in self._connections if one not in gone]
            self.retired += gone
        for address in [address for address in addresses if address not in known] * self._per_address:
            self._connections.append(added := Connection(name, address))
            added.channel, added.renew_at = self._open_channel(name, address), math.inf
