"""The interface between the gRPC handlers and a transport, which is either the native one or grpcio.

A transport moves the bytes of messages and knows nothing of their meaning. It numbers each call, and tells the
`Handlers` what happens to it; they answer through `Transport`. Everything runs on the event loop's thread, and no
method of a transport calls the handlers before it has returned.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

# The call's id, its method's index, its `authorization` header, a number for its connection, the seconds to its
# deadline (or infinity), and its message.
UnaryRequest: TypeAlias = tuple[int, int, bytes | None, int, float, bytes]
Problem: TypeAlias = Literal["TooLarge", "Malformed", "UnknownEncoding", "NoRequest", "Slow", "Busy", "Deadline"]


class Method(NamedTuple):
    path: str
    max_message_bytes: int
    streams_requests: bool = False
    streams_replies: bool = False


class Transport(Protocol):
    """Whatever is said of a call that is over is ignored."""

    def reply(self, replies: list[tuple[int, bytes]]) -> None:
        """Ends each of these calls with its one message."""

    def send(self, call_id: int, messages: list[bytes]) -> None:
        """Adds to a stream of replies. `Handlers.sent` says when they have gone out."""

    def finish(self, call_id: int, code: int, details: str, retry_after_ms: int | None) -> None:
        """Ends a call with a gRPC status, after the messages that it has been given."""

    def pause(self, call_id: int, paused: bool) -> None:
        """A paused call is not read, so flow control holds its caller back."""

    def buffered_bytes(self) -> int:
        """What it holds of requests that are not whole yet, and of replies that have not gone out."""


class Handlers(Protocol):
    @property
    def methods(self) -> Sequence[Method]: ...

    @property
    def held_bytes(self) -> int:
        """What they hold of requests and replies, which counts towards the same limit as the transport's."""

    def traced(self, call_id: int, parent: bytes, state: bytes) -> None:
        """A call's `traceparent` and `tracestate`, before it is given to `requests` or `opened`, if tracing is on."""

    def requests(self, requests: list[UnaryRequest]) -> None:
        """The calls, of methods that take one message, whose message has arrived."""

    def opened(self, call_id: int, method: int, authorization: bytes | None, peer: int, left_s: float) -> None:
        """A stream of requests has begun. Any other call comes here first if its message has yet to be read."""

    def message(self, call_id: int, message: bytes) -> None: ...

    def half_closed(self, call_id: int) -> None:
        """A stream's caller has sent its last request."""

    def sent(self, call_id: int, count: int) -> None:
        """So many more of a stream's replies have gone out."""

    def refused(self, call_id: int, method: int, problem: Problem) -> None:
        """The transport reads no more of this call, and the handlers are to finish it."""

    def cancelled(self, call_id: int) -> None:
        """The caller has gone."""
