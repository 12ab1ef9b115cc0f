"""A call that carries any number of requests, each of which gets one reply."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from freshrank.api.grpc import status
from freshrank.api.grpc.budget import Budget
from freshrank.api.grpc.transport import Transport
from session_group.errors import FreshrankError

# A request is unanswered until its reply has gone out. At either limit no more are begun or read, so flow control
# holds the caller back. The bytes are those of the requests and of their replies.
MAX_UNANSWERED_REQUESTS = 1024
MAX_UNANSWERED_BYTES = 64 * 2**20
# Each running request is taken to need the stream's largest reply so far, or this much before the first.
_FIRST_REPLY_BYTES = 2 * 2**20


class Turn:
    """One request of a stream, from when it is begun until its reply is given to the transport."""

    __slots__ = ("ordered", "reply", "size")

    def __init__(self, size: int) -> None:
        self.size, self.ordered = size, False
        self.reply: bytes | None = None


class Stream(ABC):
    """A subclass starts each request in `begin`, and gives its reply to `answer`, then or later."""

    def __init__(self, call_id: int, transport: Transport, budget: Budget, forget: Callable[[int], object]) -> None:
        self.closed = False
        self.largest_reply = 0
        self.ready_bytes = 0  # of the replies that the next `advance` gives to the transport
        self._id, self._transport, self._budget, self._forget = call_id, transport, budget, forget
        self._waiting: deque[bytes] = deque()  # received, and not yet begun
        self._running = 0
        self._in_order: deque[Turn] = deque()
        self._ready: list[bytes] = []
        self._unsent: deque[int] = deque()  # the sizes of the replies that the transport has
        self._waiting_bytes = self._turn_bytes = self._unsent_bytes = 0
        self._paused = self._ending = False
        self._error: FreshrankError | None = None

    @abstractmethod
    def begin(self, message: bytes, turn: Turn) -> None: ...

    def keep_order(self, turn: Turn) -> None:
        """Its reply will wait for those of the earlier turns that were given here."""
        turn.ordered = True
        self._in_order.append(turn)

    def answer(self, turn: Turn, reply: bytes) -> None:
        """Outside `begin`, `advance` must follow."""
        self._hold(len(reply) - turn.size)
        turn.reply, turn.size = reply, len(reply)
        if not turn.ordered:
            self._release(reply)
        while self._in_order and (first := self._in_order[0].reply) is not None:
            self._in_order.popleft()
            self._release(first)

    def receive(self, message: bytes) -> None:
        if not self._ending:
            self._waiting.append(message)
            self._count_waiting(len(message))
            self.advance()

    def sent(self, count: int) -> None:
        for _ in range(count):
            self._unsent_bytes -= self._unsent.popleft()
        self.advance()

    def end(self, error: FreshrankError | None = None) -> None:
        """Takes no more requests, and finishes when those that it has are answered. An error drops any not begun."""
        if self._ending:
            return
        self._ending, self._error = True, error
        if error is not None:
            self._waiting.clear()
            self._count_waiting(-self._waiting_bytes)
        self.advance()

    def advance(self) -> None:
        while self._waiting and self._has_room():
            message = self._waiting.popleft()
            self._count_waiting(-len(message))
            self._running += 1
            self.begin(message, Turn(len(message)))
            self._hold(len(message))
        if self._ready:
            self._transport.send(self._id, self._ready)
            self._ready, self.ready_bytes = [], 0
        if self._ending and not (self._waiting or self._running):
            status.finish(self._transport, self._id, self._error)
            self.close()
        elif (paused := self._ending or not self._has_room()) != self._paused:
            self._paused = paused
            self._transport.pause(self._id, paused)

    def close(self) -> None:
        """Frees everything at once, although requests that are running still refer to the stream."""
        self.closed = True
        self._budget.held -= self._waiting_bytes + self._turn_bytes
        self._waiting.clear()
        for turn in self._in_order:
            turn.reply = None
        self._forget(self._id)

    def _has_room(self) -> bool:
        expected = self._running * (self.largest_reply or _FIRST_REPLY_BYTES)
        return (
            self._running + len(self._unsent) < MAX_UNANSWERED_REQUESTS
            and self._turn_bytes + self._unsent_bytes + expected < MAX_UNANSWERED_BYTES
        )

    def _release(self, reply: bytes) -> None:
        self._running -= 1
        self._hold(-len(reply))
        self._ready.append(reply)
        self.ready_bytes += len(reply)
        self._unsent.append(len(reply))
        self._unsent_bytes += len(reply)

    def _count_waiting(self, size: int) -> None:
        self._waiting_bytes += size
        self._budget.held += size

    def _hold(self, size: int) -> None:
        self._turn_bytes += size
        self._budget.held += size
