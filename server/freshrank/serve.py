"""The life of `freshrank serve`: claim the ports, start the processor, listen, drain and stop."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import uvloop

from freshrank.api.grpc.choice import choose_transport, describe_transport
from freshrank.api.options import FrontEndSettings, Limits
from freshrank.config.access import Token, read_tls, read_token
from freshrank.config.server import ServerSettings
from freshrank.processor.dispatcher import Dispatcher
from freshrank.processor.local_service import LocalService
from freshrank.processor.processor import Processor
from freshrank.runtime.interpreter import tune_for_serving
from freshrank.runtime.launcher_link import answer_launcher
from freshrank.runtime.logs import configure_logging
from freshrank.runtime.ports import Ports, claim_ports
from freshrank.runtime.waiting import first_of
from freshrank.telemetry.metrics import Metrics
from freshrank.telemetry.tracing import Trace, open_tracing
from freshrank.telemetry.triton_metrics import TritonMetrics

_ADMIN_GRACE_S = 1
_MAX_OPEN_FILES = 2**20

_log = logging.getLogger(__name__)


def serve(
    path: str, settings: ServerSettings, overrides: Sequence[str] = (), launcher: socket.socket | None = None
) -> None:
    """Serves until a signal comes. A `launcher` is told the addresses, and the server stops when it hangs up."""
    configure_logging(settings.log_format, settings.log_level)
    _allow_open_files()
    with claim_ports(settings, max(1, settings.gateway_count)) as ports, open_tracing() as trace:
        front = _front_end_settings(settings, ports, trace is not None)
        admin_token = read_token("admin_token", settings.admin_token_file)
        processor = Processor(path, settings, overrides)
        tune_for_serving()  # before any model loads, so that none is frozen
        uvloop.run(_run(processor, settings, front, admin_token, ports, launcher, trace))
    _log.info("stopped")


def _allow_open_files() -> None:
    """The usual soft limit, 1,024, would be met long before the limit on connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def _front_end_settings(settings: ServerSettings, ports: Ports, tracing: bool) -> FrontEndSettings:
    limits = {name: getattr(settings, name) for name in Limits.__struct_fields__}
    limits["max_bytes_in_flight"] = max(settings.max_bytes_in_flight, settings.max_request_bytes)
    return FrontEndSettings(
        ports.addresses["grpc"],
        Limits(**limits),
        read_tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca),
        read_token("token", settings.token_file),
        settings.grpc_compression,
        settings.log_format,
        settings.log_level,
        choose_transport(settings.grpc_transport, settings.tls_client_ca is not None),
        tracing,
        settings.triton_compatible,
    )


class _Shutdown:
    """SIGTERM waits out the drain delay. Ctrl-C and a launcher's going do not, and cut it short."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.asked = asyncio.Event()
        self.urgent = asyncio.Event()
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGTERM, self._ask)
        self._loop.add_signal_handler(signal.SIGINT, self.hurry)

    def _ask(self) -> None:
        self._dispatcher.draining = True
        self.asked.set()

    def hurry(self) -> None:
        self._ask()
        self.urgent.set()


async def _run(
    processor: Processor,
    settings: ServerSettings,
    front: FrontEndSettings,
    admin_token: Token | None,
    ports: Ports,
    launcher: socket.socket | None,
    trace: Trace | None,
) -> None:
    metrics = Metrics(processor)
    if settings.triton_metrics:
        metrics.registry.register(TritonMetrics(processor.summaries))
    dispatcher = Dispatcher(processor, metrics, trace)
    shutdown = _Shutdown(dispatcher)
    addresses, gateways = ports.addresses, settings.gateway_count
    with processor:
        async with _listening(processor, dispatcher, metrics, settings, front, admin_token, ports):
            dispatcher.listening = True
            _log.info(describe_transport(front.grpc_transport, settings.tls_client_ca is not None))
            _log.info("listening: http=%s grpc=%s admin=%s gateways=%d", *addresses.values(), gateways)
            if launcher is not None:
                talk = asyncio.create_task(
                    answer_launcher(launcher, addresses, dispatcher.why_not_ready, processor.status)
                )
                talk.add_done_callback(lambda _: shutdown.hurry())
            await shutdown.asked.wait()
            _log.info("shutting down: no longer ready, finishing requests")
            await first_of(shutdown.urgent, timeout_s=settings.drain_delay_s)
            dispatcher.timeline.cut_short()


@asynccontextmanager
async def _listening(
    processor: Processor,
    dispatcher: Dispatcher,
    metrics: Metrics,
    settings: ServerSettings,
    front: FrontEndSettings,
    admin_token: Token | None,
    ports: Ports,
) -> AsyncIterator[None]:
    # Imported only now, while the models' threads verify and copy tables, which needs no GIL. No port is open yet.
    from freshrank.admin.app import admin_app
    from freshrank.admin.self_benchmark import SelfBenchmarks
    from freshrank.api.front_end import serve_front_end
    from freshrank.api.http.web import serve_app
    from freshrank.gateway.supervisor import run_gateways

    if settings.gateway_count:
        front_ends = run_gateways(dispatcher, metrics, front, ports.http)
    else:
        front_ends = serve_front_end(LocalService(dispatcher), front, ports.http[0])
    benchmarks = SelfBenchmarks(processor, dispatcher, metrics, settings, front, ports)
    host = ports.admin.getsockname()[0]
    admin = admin_app(
        processor, dispatcher, metrics, benchmarks, predict_token=front.token, admin_token=admin_token, listens_on=host
    )
    async with serve_app(admin, ports.admin, front, _ADMIN_GRACE_S), front_ends, benchmarks:
        yield
