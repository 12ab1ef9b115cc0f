"""The one interface that the transports call."""

from collections.abc import Awaitable
from typing import Protocol

from msgspec import Struct

from freshrank.status import ModelMetadata
from session_group.errors import FreshrankError
from session_group.tensors import Tensor


class Call(Struct, array_like=True, tag=0, gc=False):
    """A decoded request. It crosses a gateway's link as it is."""

    model: str
    version: int | None
    outputs: tuple[str, ...]
    layout_key: bytes
    data: bytes
    peer: int  # any number that is equal for the calls of one client connection
    received: float  # by `time.monotonic`, which all processes of a machine share
    ticket: int = 0  # the service's own, to match the answer


class Answer(Struct, array_like=True, tag=1, gc=False):
    ticket: int
    version: int
    results: list[Tensor]


class Service(Protocol):
    """Used from one event loop. A call that fails raises a `FreshrankError`."""

    def infer(self, call: Call) -> Awaitable[Answer]:
        """Runs a request, and counts it whatever its outcome."""

    async def count_refusal(self, model: str, error: FreshrankError) -> None:
        """Counts a request that could not be made into a `Call`."""

    async def why_not_ready(self) -> str | None: ...

    async def metadata(self, model: str, version: int | None) -> ModelMetadata: ...
