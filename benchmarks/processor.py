"""The processor's CPU for a `rank` request behind gateways, at 256 in flight, with a GPU that takes no time.

This process is the processor, with its real dispatcher, batcher, sessions and CUDA executor. Only the device under the
executor does nothing, so the driver's own calls are not counted. A child process stands in for the gateways: it sends
their frames over their Unix sockets and their data through shared memory, and replaces each answered request at once.

`total_us` is all of this process's CPU time, user and system. `parallel_us` is the part that kernels spend between
releasing the GIL and asking for it back, by their own thread's CPU clock; it assembles batches and finds rows.
`serial_us` is everything else, so it errs on the high side: it also has the sockets' system calls, the handing over
of the GIL, and the copying of small batches. `loop_us` is the part of `serial_us` on the event loop's thread.
"""

import argparse
import asyncio
import ctypes
import itertools
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import llvmlite.binding
import numba
import numpy as np
import uvloop

from benchmarks import harness
from freshrank.gateway import frames
from freshrank.gateway.request_memory import RequestMemory, create_request_memory
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.interpreter import tune_for_serving
from freshrank.service.interface import Answer, Call
from session_group import native
from session_group.tensors import Array, pack

IN_FLIGHT = 256
_MODEL = "rank"
_DIFFERENT_REQUESTS = 2048  # so that the rows which they name are not all in a cache
_DEADLINE_S = 10
_LOAD_TIMEOUT_S = 300


class KernelClock:
    """Adds up the CPU time that kernels spend without the GIL. It must be made before any kernel is imported.

    Kernels release and take the GIL by two functions of Python's, and are linked here to wrappers that read the clock.
    """

    def __init__(self) -> None:
        self._total_ns = np.zeros(1, np.int64)
        total, clock, word = self._total_ns.ctypes.data, time.CLOCK_THREAD_CPUTIME_ID, ctypes.c_int64
        libc = ctypes.CDLL(None)
        read_clock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, word)(("clock_gettime", libc))
        allocate = ctypes.CFUNCTYPE(word, word)(("malloc", libc))
        free = ctypes.CFUNCTYPE(None, word)(("free", libc))
        save = ctypes.CFUNCTYPE(word)(("PyEval_SaveThread", ctypes.pythonapi))
        restore = ctypes.CFUNCTYPE(None, word)(("PyEval_RestoreThread", ctypes.pythonapi))

        @native.inlined
        def now_ns() -> int:
            moment = np.empty(2, np.int64)
            read_clock(clock, native.address(moment))
            return int(moment[0] * 10**9 + moment[1])

        def release() -> int:
            note: int = allocate(16)  # the thread's state, and when it went on alone
            native.store64(note, save())
            native.store64(note + 8, now_ns())
            return note

        def take(note: int) -> None:
            spent = now_ns() - native.load64(note + 8)
            restore(native.load64(note))
            native.store64(total, native.load64(total) + spent)  # under the GIL again
            free(note)

        self._wrappers = {
            "PyEval_SaveThread": numba.cfunc("int64()")(release),
            "PyEval_RestoreThread": numba.cfunc("void(int64)")(take),
        }
        for name, wrapper in self._wrappers.items():
            llvmlite.binding.add_symbol(name, wrapper.address)

    def seconds(self) -> float:
        return float(self._total_ns[0] / 1e9)


def _nothing(*_: object) -> None:
    pass


class IdleDevice:
    """A device, its streams and its dense sessions in one. Whatever is queued is done at once, and scores are 0."""

    why_not_capturable = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        setattr(self, name, _nothing)
        return _nothing

    def allocate(self, size: int) -> Any:
        return SimpleNamespace(ptr=2**40)  # the host never reads it

    def free_bytes(self) -> int:
        return 2**40

    def pinned(self, size: int) -> Array:
        return np.zeros(size, np.uint8)

    def _itself(self, *_: object, **__: object) -> "IdleDevice":
        return self

    def _no_work(self, *_: object) -> Callable[[], None]:
        return _nothing

    stream = open_session = event = _itself
    capture = bind = _no_work

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        return [np.zeros((inputs["dense"].shape[0], 1), np.float32)]


def act_as_gateways(sockets: list[socket.socket], memories: list[str], table_rows: int, frame_calls: int) -> None:
    """Returns when the processor hangs up."""
    packed = map(pack, harness.make_requests(_MODEL, _DIFFERENT_REQUESTS, rows=table_rows))
    requests, tickets = itertools.cycle([(layout.key, data) for layout, data in packed]), itertools.count(1)

    async def keep_in_flight(peer: int, count: int) -> None:
        def send(count: int) -> None:
            now = time.monotonic()
            calls = [
                Call(_MODEL, None, (), *next(requests), peer, now, deadline=now + _DEADLINE_S, ticket=next(tickets))
                for _ in range(count)
            ]
            for start in range(0, count, frame_calls):
                link.send_now([memory.put(call) for call in calls[start : start + frame_calls]])

        def receive(messages: list[frames.FromProcessor]) -> None:
            if failure := next((message for message in messages if not isinstance(message, Answer)), None):
                raise SystemExit(f"a request failed: {failure}")
            for answer in cast(list[Answer], messages):
                memory.free(answer.ticket)
            send(len(messages))

        link, memory = frames.Link(frames.FromProcessor, receive), RequestMemory(os.open(memories[peer], os.O_RDWR))
        await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=sockets[peer])
        send(count)
        await link.closed.wait()

    async def run() -> None:
        shares = [len(range(peer, IN_FLIGHT, len(sockets))) for peer in range(len(sockets))]
        await asyncio.gather(*itertools.starmap(keep_in_flight, enumerate(shares)))

    tune_for_serving()
    uvloop.run(run())


async def measure(folder: Path, arguments: argparse.Namespace) -> list[dict[str, float]]:
    """One row for each round."""
    kernels = KernelClock()
    from freshrank.config.server import ServerSettings
    from freshrank.gateway.responder import Responder
    from freshrank.processor.dispatcher import Dispatcher
    from freshrank.processor.loading import builder
    from freshrank.processor.processor import Processor
    from freshrank.telemetry.metrics import Metrics
    from session_group.backends.cuda.backend import CudaBackend
    from session_group.group import SessionGroup

    backend: Any = partial(CudaBackend, open_device=lambda _: cast(Any, IdleDevice()))
    overrides = [f"sessions={arguments.sessions}", f"max_batch_rows={arguments.batch_rows}"]
    processor = Processor(str(folder), ServerSettings.from_flags(device="cpu"), overrides)
    tune_for_serving()
    with (
        mock.patch.object(builder, "choose_device", return_value=("cuda", "")),
        mock.patch.object(builder, "SessionGroup", partial(SessionGroup, make_backend=backend)),
        mock.patch("session_group.versions.warmup.disagreement", return_value=None),
        processor,
    ):
        async with asyncio.timeout(_LOAD_TIMEOUT_S):
            while not ((model := processor.find(_MODEL)) and model.settled):
                await asyncio.sleep(0.05)
        if not model.serving or "uncaptured" in model.status().sessions[0].device:
            raise SystemExit(f"the model does not run as on a GPU: {model.status()}")

        def totals() -> Array:
            sessions = model.status().sessions
            counts = sum(one.requests for one in sessions), sum(one.batches for one in sessions)
            return np.array([*counts, time.monotonic(), time.process_time(), kernels.seconds(), time.thread_time()])

        dispatcher = Dispatcher(processor, Metrics(processor))
        sink = dispatcher.sink(Responder.deliver)
        files = [create_request_memory() for _ in range(arguments.gateways)]
        responders = [Responder(dispatcher, sink, RequestMemory(file.fileno())) for file in files]
        memories = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files]
        ours, theirs = zip(*(frames.socket_pair() for _ in responders), strict=True)
        for responder, end in zip(responders, ours, strict=True):
            await asyncio.get_running_loop().create_unix_connection(partial(getattr, responder, "link"), sock=end)
        gateways = multiprocessing.get_context("spawn").Process(
            target=act_as_gateways, args=(list(theirs), memories, arguments.rows, arguments.frame_calls), daemon=True
        )
        gateways.start()
        while gateways.is_alive() and totals()[0] < _DIFFERENT_REQUESTS:
            await asyncio.sleep(0.05)
        marks = [totals()]
        for _ in range(arguments.rounds):
            await asyncio.sleep(arguments.seconds)
            marks.append(totals())
        if not gateways.is_alive():
            raise SystemExit("the gateways have stopped; their own error is above")
        for responder in responders:
            responder.close()
        await asyncio.to_thread(gateways.join)
    if not kernels.seconds():
        harness.progress("no kernel released the GIL, so all counts as serial")
    return [
        {
            "serial_us": (total - parallel) / requests * 1e6,
            "loop_us": loop / requests * 1e6,
            "parallel_us": parallel / requests * 1e6,
            "total_us": total / requests * 1e6,
            "requests_a_batch": requests / batches,
            "requests_a_second": requests / seconds,
        }
        for requests, batches, seconds, total, parallel, loop in np.diff(marks, axis=0).tolist()
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each round")
    parser.add_argument("--gateways", type=int, default=5, help="the default is that of a server with 16 cores")
    parser.add_argument("--frame-calls", type=int, default=8, help="the most requests that a gateway sends together")
    parser.add_argument("--sessions", type=int, default=2)
    parser.add_argument("--batch-rows", type=int, default=4096, help="max_batch_rows; the default is a GPU's")
    parser.add_argument("--rows", type=int, default=DEFAULT_ROWS, help="of each table")
    arguments = parser.parse_args()
    if min(value for name, value in vars(arguments).items() if name != "json") <= 0:
        parser.error("every number must be above 0")
    with harness.scratch() as root:
        rounds = uvloop.run(measure(harness.write_workload(_MODEL, root, arguments.rows), arguments))
    medians = {name: harness.median([one[name] for one in rounds]) for name in rounds[0]}
    harness.report([medians | {"serial_spread": harness.spread([one["serial_us"] for one in rounds])}], arguments.json)


if __name__ == "__main__":
    main()
