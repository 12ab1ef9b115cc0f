"""The bound on the bytes that one HTTP port holds for all its callers: request bodies, and replies not yet read.

A large request that would pass the bound is refused. Small requests have a reserve beyond it, and when that is full
too, the callers who have kept the server waiting longest are cut off. So stalled transfers cannot shut small ones out.
"""

from collections.abc import Callable

from session_group.errors import UnavailableError

SMALL_REQUEST_BYTES = 2**20
RESERVE_BYTES = 16 * 2**20
RETRY_AFTER_S = 1


class BytesInFlight:
    """Belongs to the event loop."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self.holders: dict[HeldBytes, None] = {}  # oldest first

    def refusal(self) -> UnavailableError:
        text = f"this port holds its limit of {self.limit} bytes for callers; try again or raise --max-bytes-in-flight"
        return UnavailableError(text, RETRY_AFTER_S)

    def make_room(self, keep: "HeldBytes") -> bool:
        """Cuts off other callers until the total is within the reserve, and says whether it is."""
        while self.total > self.limit + RESERVE_BYTES:
            oldest = next((one for one in self.holders if one is not keep and one.waits_for_caller()), None)
            if oldest is None:
                return False
            oldest.cut_off(str(self.refusal()))
            oldest.release()
        return True


class HeldBytes:
    """The bytes of one connection's request, or of its reply."""

    def __init__(
        self, port: BytesInFlight, waits_for_caller: Callable[[], bool], cut_off: Callable[[str], None]
    ) -> None:
        self.waits_for_caller, self.cut_off = waits_for_caller, cut_off
        self._port, self._size = port, 0

    def hold_request(self, size: int) -> None:
        """`size` is all of the request so far. However large, it has room beside a few small ones."""
        port = self._port
        self._resize(size)
        if port.total <= port.limit or port.total - self._size <= SMALL_REQUEST_BYTES:
            return
        if size > SMALL_REQUEST_BYTES or not port.make_room(self):
            self.release()
            raise port.refusal()

    def hold_reply(self, size: int) -> None:
        """The work is done, so a reply is never refused."""
        self._resize(size)
        self._port.make_room(self)

    def release(self) -> None:
        self._port.total -= self._size
        self._size = 0
        self._port.holders.pop(self, None)

    def _resize(self, size: int) -> None:
        size = min(size, self._port.limit)  # so that no one transfer takes the reserve
        self._port.total += size - self._size
        self._size = size
        self._port.holders[self] = None
