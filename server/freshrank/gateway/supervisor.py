"""Starts the gateways, replaces one that dies, and stops them."""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from functools import partial

from freshrank.api.front_end import GRACE_S
from freshrank.api.options import FrontEndSettings
from freshrank.gateway import frames
from freshrank.gateway.request_memory import RequestMemory, create_request_memory
from freshrank.gateway.responder import Responder
from freshrank.processor.dispatcher import Dispatcher
from freshrank.runtime.child import ONE_BLAS_THREAD, Child
from freshrank.runtime.waiting import first_of
from freshrank.telemetry.metrics import Metrics
from session_group.errors import FreshrankError

START_TIMEOUT_S = 120
RETRY_DELAY_S = 1
_EXIT_TIMEOUT_S = 5

_log = logging.getLogger(__name__)


class _Slot:
    """One HTTP listener, and the gateway that serves it for now."""

    def __init__(
        self,
        new_responder: Callable[[RequestMemory], Responder],
        metrics: Metrics,
        settings: FrontEndSettings,
        listener: socket.socket,
    ) -> None:
        self.started = asyncio.Event()
        self.stopping = asyncio.Event()
        self._new_responder = new_responder
        self._metrics = metrics
        self._settings = settings
        self._listener = listener

    async def keep_filled(self) -> None:
        """Returns once stopped. It raises only if the first gateway fails to start, as the next would too."""
        while not self.stopping.is_set():
            try:
                listened, ending = await self._run_gateway()
            except Exception as error:  # nothing may leave the slot empty for good
                listened, ending = False, f"could not be run ({error!r})"
            if self.stopping.is_set():
                return
            if not self.started.is_set():
                self.started.set()  # whoever waits for it finds this task ended
                raise FreshrankError(f"a gateway {ending} before it listened; its own error is above")
            _log.warning("a gateway %s; starting another", ending)
            self._metrics.gateway_restarts += 1
            if not listened:
                await first_of(self.stopping, timeout_s=RETRY_DELAY_S)

    async def _run_gateway(self) -> tuple[bool, str]:
        """One gateway's whole life: whether it came to listen, and how it ended."""
        memory = create_request_memory()
        responder = self._new_responder(RequestMemory(memory.fileno()))
        link = responder.link
        ours, theirs = frames.socket_pair()
        with memory, theirs, contextlib.closing(responder):
            await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)
            process = self._spawn(theirs, memory.fileno())
            theirs.close()
            self._metrics.gateway_pids.add(process.pid)
            try:
                await first_of(responder.listening, link.closed, self.stopping, timeout_s=START_TIMEOUT_S)
                if responder.listening.is_set():
                    self.started.set()
                    self._metrics.gateways += 1
                    await first_of(link.closed, self.stopping)
                    self._metrics.gateways -= 1
                if self.stopping.is_set():
                    self._listener.close()
                    link.send(frames.Stop())
                    await first_of(link.closed, timeout_s=GRACE_S + _EXIT_TIMEOUT_S)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(process.wait, _EXIT_TIMEOUT_S)
            finally:
                self._metrics.gateway_pids.discard(process.pid)
                status = process.stop()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return responder.listening.is_set(), f"(pid {process.pid}) {ending}"

    def _spawn(self, link: socket.socket, memory: int) -> Child:
        fds = link.fileno(), self._listener.fileno(), memory
        process = Child("freshrank.gateway", *map(str, fds), fds=fds, env=os.environ | ONE_BLAS_THREAD)
        with process.link, contextlib.suppress(OSError):
            process.link.send(self._settings)
        return process


@contextlib.asynccontextmanager
async def run_gateways(
    dispatcher: Dispatcher, metrics: Metrics, settings: FrontEndSettings, listeners: list[socket.socket]
) -> AsyncIterator[None]:
    """Every gateway listens on entry. On exit each has finished its requests and ended."""
    new_responder = partial(Responder, dispatcher, dispatcher.sink(Responder.deliver))
    slots = [_Slot(new_responder, metrics, settings, listener) for listener in listeners]
    tasks = [asyncio.create_task(slot.keep_filled()) for slot in slots]
    try:
        for slot, task in zip(slots, tasks, strict=True):
            await slot.started.wait()
            if task.done():
                task.result()
        yield
    finally:
        for slot in slots:
            slot.stopping.set()
        await asyncio.gather(*tasks, return_exceptions=True)
