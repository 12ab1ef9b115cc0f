"""What a sender is given and what it reports, whatever the protocol."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

LOST = "no answer in time"
MAX_REPLY_BYTES = 2**28
SHOWN_CHARACTERS = 400


class Answer(NamedTuple):
    """How one request ended."""

    request_id: int
    error: str | None
    round_trip_s: float = 0
    version: str = ""
    reply: bytes = b""
    lag_s: float = 0  # how long the sender's loop took to notice the request
    overloaded: bool = False  # the error says that the server had too much to do


Outgoing: TypeAlias = tuple[int, int]  # a request's id, and the index of a payload
Done: TypeAlias = Callable[[Sequence[Answer]], None]


class Sender(Protocol):
    def send(self, outgoing: Sequence[Outgoing]) -> None:
        """Any thread may call it. It does not wait for the server."""

    def cpu_seconds(self) -> list[float]:
        """So far, for each process that does nothing but generate load."""
