"""Sends ready-made requests over gRPC or HTTP from one thread, and reports how each one ended."""

import threading
import time
from collections.abc import Sequence

import uvloop

from freshrank.loadgen.driver.answers import Done, Outgoing
from freshrank.loadgen.driver.grpc_calls import GrpcCalls
from freshrank.loadgen.driver.http_calls import HttpCalls
from freshrank.loadgen.requests.payloads import Payloads, Route


class NetworkSender:
    def __init__(self, route: Route, payloads: Payloads, done: Done) -> None:
        self._calls = (GrpcCalls if route.protocol == "grpc" else HttpCalls)(route, payloads, done)
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="sender", daemon=True).start()

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        self._loop.call_soon_threadsafe(self._calls.start, outgoing, time.monotonic())

    def cpu_seconds(self) -> list[float]:
        return [time.process_time()]
