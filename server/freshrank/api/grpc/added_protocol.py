"""What a second protocol gives the gRPC port, whose tokens, limits and transports it then shares."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from freshrank.api.grpc.budget import Budget
from freshrank.service.interface import TraceHeaders


class Arrival(NamedTuple):
    """Each is the field of a `Call`."""

    peer: int
    received: float
    deadline: float
    trace: TraceHeaders | None


class AddedProtocol(Protocol):
    """Each of its methods takes one message, gives one, and needs the token."""

    file: Any  # the descriptor of its services, for reflection
    infer_path: str
    questions: dict[str, Callable[[bytes], Awaitable[Any]]]  # the other methods, by path

    async def infer(self, message: bytes, arrival: Arrival, budget: Budget) -> bytes:
        """It counts its own refusals, and is cancelled if its caller goes."""
