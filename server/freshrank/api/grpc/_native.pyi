"""The extension that is built from the crate in `transport/`."""

from collections.abc import Sequence
from typing import Any

from freshrank.api.grpc.transport import UnaryRequest

class Server:
    """For one thread. `reply`, `send`, `finish` and `pause` are `Transport`'s, but write nothing until `flush`."""

    def __init__(
        self,
        listener: int,
        methods: Sequence[tuple[str, bool, int]],
        tls: tuple[bytes, bytes, bytes | None] | None,
        compression: str,
        max_connections: int,
        max_bytes_in_flight: int,
        transfer_timeout_s: float,
        idle_timeout_s: float,
    ) -> None:
        """It owns the descriptor `listener` from now on. TLS files that it cannot use raise ValueError."""

    def report_traces(self) -> None:
        """From now on `poll` also gives the event `traced`."""

    def fileno(self) -> int:
        """Readable when `poll` has something to do."""

    def poll(self, held_bytes: int) -> tuple[list[tuple[str, tuple[Any, ...]]], list[UnaryRequest]]:
        """What has happened: names of the handlers' methods with their arguments, and then the whole requests."""

    def reply(self, replies: list[tuple[int, bytes]]) -> None: ...
    def send(self, call_id: int, messages: list[bytes]) -> None: ...
    def finish(self, call_id: int, code: int, details: str, retry_after_ms: int | None) -> None: ...
    def pause(self, call_id: int, paused: bool) -> None: ...
    def flush(self) -> None: ...
    def buffered_bytes(self) -> int: ...
    def connections(self) -> int: ...
    def stop_listening(self) -> None: ...

def split(message: bytes) -> tuple[bytes, str, tuple[bytes, ...], bytes, bytes] | None:
    """A request's header, id, parameters, tensor sizes (packed as `array("q")` does) and joined tensors.

    None if it has no raw tensors, or is anything but plainly well formed.
    """
