"""The stages of chosen requests, as a trace that Perfetto and chrome://tracing open."""

import asyncio
import heapq
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from freshrank.runtime.waiting import first_of
from freshrank.service.context import Context
from session_group.errors import UnavailableError
from session_group.request import Request

MAX_RECORDINGS = 4
_STAGES = ("decode and admit", "queue", "compute", "hand back")


class _Span(NamedTuple):
    marks: tuple[float, ...]  # when each stage began, and when the last ended
    model: str
    details: dict[str, Any]


@dataclass(eq=False)
class Recording:
    """Of the answered requests that match `model` and `id_prefix`, it keeps one in `every`, up to `count`."""

    count: int
    every: int = 1
    model: str = ""
    id_prefix: str = ""
    seen: int = 0
    spans: list[_Span] = field(default_factory=list)
    full: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, requests: list[Request], now: float) -> None:
        for request in requests:
            context: Context = request.context
            call = context.call
            if self.full.is_set() or self.model not in ("", context.model) or not call.id.startswith(self.id_prefix):
                continue
            if self.seen % self.every == 0:
                began = request.submitted + request.queue_s
                marks = (call.received, request.submitted, began, began + request.compute_s, now)
                details = {"id": call.id, "version": request.version, "batch_rows": request.batch_rows}
                self.spans.append(_Span(marks, context.model, details | {"request_bytes": len(call.data)}))
            self.seen += 1
            if len(self.spans) >= self.count:
                self.full.set()


class Timeline:
    """Belongs to the processor's event loop. It costs nothing while `recordings` is empty."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []

    def cut_short(self) -> None:
        for recording in self.recordings:
            recording.full.set()

    async def record(self, recording: Recording, timeout_s: float) -> dict[str, Any]:
        if len(self.recordings) >= MAX_RECORDINGS:
            raise UnavailableError(f"{MAX_RECORDINGS} timelines are being recorded already; try again")
        self.recordings.append(recording)
        try:
            await first_of(recording.full, timeout_s=timeout_s)
        finally:
            self.recordings.remove(recording)
        return await asyncio.to_thread(_chrome_trace, recording.spans)


def _chrome_trace(spans: list[_Span]) -> dict[str, Any]:
    """Requests that overlap go on separate tracks, since a track's events must nest."""
    events: list[dict[str, Any]] = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "requests"}}]
    busy_until: list[tuple[float, int]] = []
    origin = min((span.marks[0] for span in spans), default=0)
    for marks, model, details in sorted(spans, key=lambda span: span.marks):
        track = heapq.heappop(busy_until)[1] if busy_until and busy_until[0][0] <= marks[0] else len(busy_until) + 1
        heapq.heappush(busy_until, (marks[-1], track))
        times, place = [round(1e6 * (mark - origin)) for mark in marks], {"ph": "X", "pid": 1, "tid": track}
        events.append({"name": model, "cat": "request", "ts": times[0], "dur": times[-1] - times[0], "args": details})
        events[-1] |= place
        for stage, start, end in zip(_STAGES, times, times[1:], strict=False):
            events.append({"name": stage, "cat": "stage", "ts": start, "dur": end - start} | place)
    return {"traceEvents": events, "displayTimeUnit": "ms"}
