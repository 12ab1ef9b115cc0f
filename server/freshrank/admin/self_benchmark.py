"""Benchmarks that a server runs against itself, one at a time. It all belongs to the event loop's thread."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from freshrank.api.front_end import serve_front_end
from freshrank.api.options import FrontEndSettings
from freshrank.config.access import Token
from freshrank.config.server import ServerSettings
from freshrank.gateway.supervisor import run_gateways
from freshrank.loadgen.endpoint import BenchmarkRequest, without_flags
from freshrank.loadgen.report.result import CancelledError, Progress, Reading, Result
from freshrank.processor.dispatcher import Dispatcher
from freshrank.processor.local_service import LocalService
from freshrank.processor.processor import Processor
from freshrank.runtime.ports import Ports, claim_ports
from freshrank.telemetry.metrics import Metrics
from freshrank.telemetry.traffic import STAGES
from session_group.delta import nearest
from session_group.errors import FreshrankError, InvalidRequestError, NotFoundError, UnavailableError
from session_group.tensors import quote

KEPT_FOR_A_MODEL, KEPT_BENCHMARKS = 20, 200
_SHORTEST_MOMENT_S = 0.1  # the remainder at the end of a run is too short to have a rate
LIMIT_S = 1200  # from start to end, with any search. Progress comes twice a second, so this bounds the series too.
_PARAMETERS = {"traffic": "benchmark", "priority": 255}
_NO_TLS = "requests came in through a private loopback port, so the cost of TLS is not in these figures"

_log = logging.getLogger(__name__)


class BusyError(FreshrankError):
    """Another benchmark is running."""


class Moment(Struct, frozen=True):
    time_s: float  # since measuring began
    qps: float
    p50_ms: float
    p99_ms: float


class Benchmark(Struct, kw_only=True):
    id: str
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    request: BenchmarkRequest
    started_at: float
    versions: tuple[int | None, int | None]  # of the model, at the start and at the end
    progress: Progress = Progress("preparing")
    series: list[Moment] = []
    result: Result | None = None
    error: str | None = None


class SelfBenchmarks:
    """Leaving the context cancels the benchmark that is running, and waits for its process to end."""

    def __init__(
        self,
        processor: Processor,
        dispatcher: Dispatcher,
        metrics: Metrics,
        settings: ServerSettings,
        front: FrontEndSettings,
        ports: Ports,
    ) -> None:
        self._processor, self._dispatcher, self._metrics = processor, dispatcher, metrics
        self._settings, self._front, self._addresses = settings, front, ports.addresses
        self._benchmarks: dict[str, Benchmark] = {}
        self._task: asyncio.Task[None] | None = None
        self._cancel = threading.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stop()

    def all(self) -> Sequence[Benchmark]:
        """Newest first."""
        return list(reversed(self._benchmarks.values()))

    def get(self, id: str) -> Benchmark:
        if id not in self._benchmarks:
            raise NotFoundError(f"there is no benchmark {quote(id)}; a model keeps its latest {KEPT_FOR_A_MODEL}")
        return self._benchmarks[id]

    def start(self, request: BenchmarkRequest) -> Benchmark:
        names = [model.name for model in self._processor.status()]
        if not request.model and len(names) != 1:
            raise InvalidRequestError(f'say which model to measure in the field "model"; {nearest("", names)}')
        request = replace(request, model=request.model or names[0])
        self._processor.metadata(request.model)  # raises unless it serves
        if self._dispatcher.draining:
            raise UnavailableError("the server is shutting down")
        if running := next((one for one in self.all() if one.state == "running"), None):
            raise BusyError(f"benchmark {running.id} is running; wait for it, or DELETE /benchmarks/{running.id}")
        versions = (self._processor.newest_version(request.model),) * 2
        benchmark = Benchmark(id=secrets.token_hex(8), request=request, started_at=time.time(), versions=versions)
        for old in [one for one in self.all() if one.request.model == request.model][KEPT_FOR_A_MODEL - 1 :]:
            del self._benchmarks[old.id]
        self._benchmarks = dict([*self._benchmarks.items(), (benchmark.id, benchmark)][-KEPT_BENCHMARKS:])
        self._cancel = threading.Event()
        self._task = asyncio.create_task(self._run(benchmark, self._cancel))
        return benchmark

    async def cancel(self, id: str) -> Benchmark:
        """One that has ended is left as it is."""
        if (benchmark := self.get(id)).state == "running":
            await self._stop()
        return benchmark

    async def _stop(self) -> None:
        self._cancel.set()
        if self._task:
            await asyncio.wait([self._task])

    async def _run(self, benchmark: Benchmark, cancel: threading.Event) -> None:
        request, loop, began = benchmark.request, asyncio.get_running_loop(), 0.0

        def note(progress: Progress) -> None:
            nonlocal began
            benchmark.progress = progress
            if (now := progress.current) and now.seconds >= _SHORTEST_MOMENT_S:
                began = began or time.monotonic() - progress.elapsed_s
                benchmark.series.append(Moment(round(time.monotonic() - began, 3), now.qps, now.p50_ms, now.p99_ms))

        def progressed(progress: Progress) -> None:
            loop.call_soon_threadsafe(note, progress)

        _log.info("benchmark %s of model %s has started", benchmark.id, quote(request.model))
        try:
            async with self._addresses_to_call() as (addresses, token):
                result = await asyncio.to_thread(self._measure, request, addresses, token, progressed, cancel)
            notes = (*map(without_flags, result.notes), *[_NO_TLS] * bool(self._front.tls))
            benchmark.result = replace(result, reasons=tuple(map(without_flags, result.reasons)), notes=notes)
            benchmark.state = "done"
        except CancelledError:
            benchmark.state = "cancelled"
        except Exception as error:  # whatever happens, the next benchmark must be able to start
            if not isinstance(error, FreshrankError):
                _log.exception("benchmark %s failed unexpectedly", benchmark.id)
            text = str(error).encode(errors="replace").decode()
            benchmark.state, benchmark.error = "failed", without_flags(text) or repr(error)
        with suppress(FreshrankError):  # the model may have gone
            benchmark.versions = benchmark.versions[0], self._processor.newest_version(request.model)
        _log.info("benchmark %s has ended: %s", benchmark.id, benchmark.state)

    def _measure(
        self,
        request: BenchmarkRequest,
        addresses: dict[str, str],
        token: Token | None,
        progress: Callable[[Progress], None],
        cancel: threading.Event,
    ) -> Result:
        """Blocks, so it runs on a thread."""
        from freshrank.loadgen.isolated import Job, run_isolated

        transport = "grpc" if request.protocol == "grpc" else "http"
        host, _, port = addresses[transport].rpartition(":")
        host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
        spec = request.spec(
            f"{transport}://{host}:{port}",
            overrides=self._processor.overrides,
            parameters=_PARAMETERS,
            headers={"authorization": f"Bearer {token.secret.decode()}"} if token else {},
        )
        cache = self._settings.cache_dir  # where the model's plan already is
        job = Job(spec, self._processor.path, {"FRESHRANK_CACHE_DIR": str(cache)} if cache else {})
        return run_isolated(job, LIMIT_S, progress, cancel, self._counters(request.model))

    def _counters(self, model: str) -> Callable[[], Reading]:
        def read() -> Reading:
            counts = self._metrics.recorded(model, benchmark=True)
            seconds = {stage: one.sum for stage, one in zip(STAGES, counts.stages, strict=True)}
            sessions = next((one.sessions for one in self._processor.status() if one.name == model), ())
            return Reading(counts.outcomes["ok"], seconds, sessions)

        return read

    @asynccontextmanager
    async def _addresses_to_call(self) -> AsyncIterator[tuple[dict[str, str], Token | None]]:
        """The server's own ports; under TLS, like ones on loopback, opened by a token that is made for this run.

        A server holds no client certificate, nor always the authority and name that its own would be checked by.
        """
        if self._front.tls is None:
            yield self._addresses, self._front.token
            return
        private = {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0, "admin_port": 0}
        gateways, token = self._settings.gateway_count, Token(secrets.token_hex(32).encode())
        with claim_ports(self._settings.model_copy(update=private), max(1, gateways)) as ports:
            addresses = ports.addresses
            ports.admin.close()
            front = replace(self._front, grpc_address=addresses["grpc"], tls=None, token=token)
            if gateways:  # with metrics of their own, so that they are not counted among the server's gateways
                front_ends = run_gateways(self._dispatcher, Metrics(self._processor), front, ports.http)
            else:
                front_ends = serve_front_end(LocalService(self._dispatcher), front, ports.http[0])
            async with front_ends:
                yield addresses, token
