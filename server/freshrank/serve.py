"""The life of `freshrank serve`: claim the ports, start the processor, listen, drain and stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Sequence

import msgspec
import uvloop

from freshrank.api.admin import admin_app
from freshrank.api.front_end import FrontEndSettings, serve_front_end
from freshrank.api.web import serve_app
from freshrank.gateway.supervisor import run_gateways
from freshrank.interpreter import tune_for_serving
from freshrank.logs import configure_logging
from freshrank.metrics import Metrics
from freshrank.ports import Ports, claim_ports
from freshrank.processor import Processor
from freshrank.service.dispatcher import Dispatcher
from freshrank.service.local import LocalService
from freshrank.settings import ServerSettings
from freshrank.waiting import first_of

_ADMIN_GRACE_S = 1

_log = logging.getLogger(__name__)


def serve(
    path: str, settings: ServerSettings, overrides: Sequence[str] = (), launcher: socket.socket | None = None
) -> None:
    """Serves until a signal comes. A `launcher` is told the addresses, and the server stops when it hangs up."""
    configure_logging()
    with claim_ports(settings, max(1, settings.gateway_count)) as ports:
        processor = Processor(path, settings, overrides)
        tune_for_serving()  # before any model loads, so that none is frozen
        uvloop.run(_run(processor, settings, ports, launcher))
    _log.info("stopped")


class _Shutdown:
    """SIGTERM waits out the drain delay. Ctrl-C and a launcher's going do not, and cut it short."""

    def __init__(self, dispatcher: Dispatcher, launcher: socket.socket | None) -> None:
        self.asked = asyncio.Event()
        self.urgent = asyncio.Event()
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGTERM, self._ask)
        self._loop.add_signal_handler(signal.SIGINT, self._hurry)
        if launcher is not None:
            self._loop.add_reader(launcher, self._launcher_gone, launcher)

    def _ask(self) -> None:
        self._dispatcher.draining = True
        self.asked.set()

    def _hurry(self) -> None:
        self._ask()
        self.urgent.set()

    def _launcher_gone(self, launcher: socket.socket) -> None:
        self._loop.remove_reader(launcher)
        self._hurry()


async def _run(processor: Processor, settings: ServerSettings, ports: Ports, launcher: socket.socket | None) -> None:
    metrics = Metrics(processor)
    dispatcher = Dispatcher(processor, metrics)
    shutdown = _Shutdown(dispatcher, launcher)
    addresses, gateways = ports.addresses, settings.gateway_count
    front = FrontEndSettings(addresses["grpc"], settings.max_request_bytes)
    if gateways:
        front_ends = run_gateways(dispatcher, metrics, front, ports.http)
    else:
        front_ends = serve_front_end(LocalService(dispatcher), front, ports.http[0])
    with processor:
        async with serve_app(admin_app(processor, metrics), ports.admin, _ADMIN_GRACE_S), front_ends:
            _log.info("listening: http=%s grpc=%s admin=%s gateways=%d", *addresses.values(), gateways)
            if launcher is not None:
                with contextlib.suppress(OSError):
                    launcher.sendall(msgspec.json.encode(addresses) + b"\n")
            await shutdown.asked.wait()
            _log.info("shutting down: no longer ready, finishing requests")
            await first_of(shutdown.urgent, timeout_s=settings.drain_delay_s)
