"""The limit on all the bytes that one front end's gRPC port holds: --max-bytes-in-flight."""

from collections.abc import Iterator
from contextlib import contextmanager

from freshrank.api.grpc.transport import Transport
from session_group.errors import UnavailableError

# A request or reply up to this size is never refused for lack of room. Limits on their number bound those.
SMALL_BYTES = 2**10
_RETRY_AFTER_S = 0.1


class Budget:
    """`held` is what the handlers have, and the transport counts the rest."""

    def __init__(self, transport: Transport, limit: int) -> None:
        self.held = 0
        self._transport, self._limit = transport, limit

    def check_request(self, size: int) -> None:
        """For a request that is not in `held`."""
        if size > SMALL_BYTES and self.held + self._transport.buffered_bytes() + size > self._limit:
            raise self.refusal()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Checks that there is room for so many more bytes of a request, and counts them."""
        self.check_request(size)
        self.held += size
        try:
            yield
        finally:
            self.held -= size

    def check_reply(self, size: int, batch_bytes: int = 0) -> None:
        """Requests leave the second half free, so work is thrown away only when callers do not read their replies."""
        if size > SMALL_BYTES and self.held + self._transport.buffered_bytes() + batch_bytes > 2 * self._limit:
            raise self.refusal()

    def refusal(self) -> UnavailableError:
        text = f"the requests and unread replies in flight are over {self._limit} bytes; see --max-bytes-in-flight"
        return UnavailableError(text, _RETRY_AFTER_S)
