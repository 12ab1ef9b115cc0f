"""The one interface that the transports call."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from freshrank.service.status import ModelMetadata
from freshrank.service.top_k import TopK
from session_group.errors import FreshrankError
from session_group.tensors import Tensor

MAX_LOGGED_ID_CHARACTERS = 128
MAX_TRACE_HEADER_BYTES = 512
MIN_VERSION_OF = "min_version."  # and a model's name: the parameter that holds for one arm of a route

# Names and values. They are hashable, so a transport encodes each combination once.
ReplyParameters: TypeAlias = tuple[tuple[str, str | int], ...]
# The caller's `traceparent`, and its `tracestate` or nothing.
TraceHeaders: TypeAlias = tuple[bytes, bytes]


class Call(Struct, array_like=True, tag=0, gc=False):
    """A decoded request. It crosses a gateway's link as it is."""

    model: str
    version: int | None
    outputs: tuple[str, ...]
    layout_key: bytes
    data: bytes
    peer: int  # any number that is equal for the calls of one client connection
    received: float  # by `time.monotonic`, which all processes of a machine share
    id: str = ""  # for the log and the timeline
    deadline: float = math.inf  # by the same clock
    priority: int = 0
    min_version: int = 0
    benchmark: bool = False
    top: TopK | None = None  # the service checks it against the answer, and the transport applies it
    parameters: dict[str, str] | None = None  # those that only a route reads, as text; shared, so never changed
    trace: TraceHeaders | None = None  # only while tracing is on
    timeout_s: float = math.inf  # limits only the wait for a session, and only if the model allows that
    classes: dict[str, int] | None = None  # how many, for the outputs that are to be classified; shared too
    ticket: int = 0  # the service's own, to match the answer
    span: tuple[int, int] | None = None  # where `data` is in a gateway's `RequestMemory`, if it is there


class Answer(Struct, array_like=True, tag=1, gc=False):
    ticket: int
    version: int
    results: list[Tensor]
    parameters: ReplyParameters = ()
    id: str = ""  # made by the server; the reply carries it if the caller sent none


Outcome: TypeAlias = Answer | FreshrankError
# Gets the calls of one batch, each with the handle that it was submitted with. It must not raise.
Deliver: TypeAlias = Callable[[list[tuple[Call, Any, Outcome]]], None]
# Takes a call and any handle. It returns a refusal, or else the outcome is delivered in a later turn of the loop.
Submit: TypeAlias = Callable[[Call, Any], FreshrankError | None]


class Statistics(Struct, frozen=True):
    """Totals for a version that was loaded whole, and for the deltas that have followed it."""

    versions: tuple[int, ...]  # those of them that are retained, oldest first
    loaded_as: int
    answered: int
    rows: int
    executions: int
    stage_s: tuple[float, ...]  # total, queue and compute, summed over the answered requests
    last_answer: float  # seconds since the Unix epoch, or 0
    failures: dict[str, int]  # by Triton's word for the reason
    failed_s: float = 0
    waiting: int = 0
    batches: tuple[tuple[int, int, float], ...] = ()  # for each size: its rows, its executions and their seconds


class ModelSummary(Struct, frozen=True):
    """For the repository index and the statistics."""

    name: str
    state: str  # as in its status, or empty for a model in the repository that nobody has loaded
    reason: str
    versions: tuple[int, ...] = ()
    statistics: tuple[Statistics, ...] = ()  # newest first


class Service(Protocol):
    """Used from one event loop. A call that fails raises a `FreshrankError`."""

    def infer(self, call: Call) -> asyncio.Future[Answer]:
        """Runs a request, and counts it whatever its outcome. A refusal may be raised at once."""

    def submitter(self, deliver: Deliver) -> Submit:
        """A cheaper form of `infer`, which makes no future and answers a whole batch at once."""

    def abandon(self, call: Call) -> None:
        """Says that nobody waits for a running call, so that it is not run if it has not begun."""

    async def count_refusal(self, model: str, error: FreshrankError, request_id: str = "") -> None:
        """Counts a request that could not be made into a `Call`."""

    async def why_not_live(self) -> str | None: ...

    async def why_not_ready(self) -> str | None: ...

    async def metadata(self, model: str, version: int | None) -> ModelMetadata: ...

    async def check_layout(self, model: str, version: int | None, layout_key: bytes) -> None:
        """Raises if the inputs' names, types and shapes alone would make `infer` refuse. Nothing is counted."""

    async def example(self, model: str) -> tuple[Tensor, ...]:
        """The inputs of a small request that the model answers, or nothing if none is known."""

    async def summaries(self) -> list[ModelSummary]: ...

    async def max_batch_size(self, model: str) -> int:
        """As Triton reports it. Above 0, the first axis of every tensor counts a batch."""

    async def control(self, model: str, load: bool) -> None:
        """Loads a model, again if it is loaded, or unloads it. It returns once that is done."""


def resolve_futures(outcomes: list[tuple[Call, Any, Outcome]]) -> None:
    """The `Deliver` for handles that are futures, by which a service builds `infer` on `submitter`."""
    for _, future, outcome in outcomes:
        if future.cancelled():
            continue
        if isinstance(outcome, Answer):
            future.set_result(outcome)
        else:
            future.set_exception(outcome.without_frames())  # or the error, its frames and the data would form a cycle
