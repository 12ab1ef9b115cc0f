"""gRPC load on loopback from requests that were serialised beforehand, bounded in time."""

import asyncio
import shutil
import struct
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
import uvloop

from benchmarks.harness import Arrays
from freshrank_client._codec import INFER_METHOD, encode_request
from freshrank_client._targets import channel_options

_LONGEST_CALL_S = 60


@dataclass
class Outcome:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)  # of the calls that were answered
    failures: Counter[str] = field(default_factory=Counter)
    refusals: list[float] = field(default_factory=list)  # the latencies of those that failed as UNAVAILABLE

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, rank: float) -> float:
        return float(np.percentile(self.latencies, rank)) * 1000

    def checked(self) -> "Outcome":
        if self.failures or not self.latencies:
            raise RuntimeError(f"calls failed: {dict(self.failures)}")
        return self


def serialise(model: str, requests: Sequence[Arrays]) -> list[bytes]:
    return [encode_request(model, request) for request in requests]


def closed_loop(target: str, bodies: Sequence[bytes], seconds: float, in_flight: int = 16) -> Outcome:
    """Keeps `in_flight` calls going."""

    async def run() -> Outcome:
        outcome, started = Outcome(), time.monotonic()

        async def caller(call: Any, number: int) -> None:
            while (now := time.monotonic()) < started + seconds:
                await _send(call, bodies[number % len(bodies)], now, None, outcome)
                number += in_flight

        async with _calls(target, min(4, in_flight)) as calls:
            await asyncio.gather(*(caller(calls[n % len(calls)], n) for n in range(in_flight)))
        outcome.seconds = time.monotonic() - started
        return outcome

    return uvloop.run(run())


def h2load(target: str, body: bytes, seconds: float, in_flight: int = 16, connections: int = 4) -> None:
    """As `closed_loop`, with one request and a caller that costs far less. It does not see whether calls fail."""
    if not shutil.which("h2load"):
        raise SystemExit("h2load is not on PATH; it is in Debian's nghttp2-client")
    with tempfile.NamedTemporaryFile() as file:
        file.write(struct.pack(">BI", 0, len(body)) + body)
        file.flush()
        load = [f"--duration={seconds * 1000:.0f}ms", f"--clients={connections}", f"-m{in_flight // connections}"]
        headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        command = ["h2load", *load, *headers, f"--data={file.name}", f"http://{target}{INFER_METHOD}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=seconds + _LONGEST_CALL_S)


def open_loop(
    target: str, bodies: Sequence[bytes], seconds: float, rate: float, deadline_s: float | None = None, seed: int = 0
) -> Outcome:
    """Poisson arrivals. Latency counts from when a call was due, so a slow server cannot slow its own load."""

    async def run() -> Outcome:
        outcome, pending = Outcome(seconds), set[asyncio.Task[None]]()
        due = np.cumsum(np.random.default_rng(seed).exponential(1 / rate, int(2 * rate * seconds) + 10))
        async with _calls(target, 4) as calls:
            started = time.monotonic()
            for number, at in enumerate((started + due[due < seconds]).tolist()):
                await asyncio.sleep(max(0, at - time.monotonic()))
                sending = _send(calls[number % 4], bodies[number % len(bodies)], at, deadline_s, outcome)
                pending.add(task := asyncio.create_task(sending))
                task.add_done_callback(pending.discard)
            await asyncio.gather(*pending)
        return outcome

    return uvloop.run(run())


@asynccontextmanager
async def _calls(target: str, connections: int) -> AsyncIterator[list[Any]]:
    options = [*channel_options(target), ("grpc.use_local_subchannel_pool", 1)]
    channels = [grpc.aio.insecure_channel(target, options) for _ in range(connections)]
    try:
        await asyncio.wait_for(asyncio.gather(*(channel.channel_ready() for channel in channels)), _LONGEST_CALL_S)
        yield [channel.unary_unary(INFER_METHOD) for channel in channels]
    finally:
        await asyncio.gather(*(channel.close() for channel in channels))


async def _send(call: Any, body: bytes, due: float, deadline_s: float | None, outcome: Outcome) -> None:
    """No deadline is sent unless one is given, since it costs the server something and changes what it admits."""
    try:
        async with asyncio.timeout(_LONGEST_CALL_S):
            await call(body, timeout=deadline_s)
    except grpc.aio.AioRpcError as error:
        outcome.failures[error.code().name] += 1
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            outcome.refusals.append(time.monotonic() - due)
    else:
        outcome.latencies.append(time.monotonic() - due)
