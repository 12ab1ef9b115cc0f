"""The one door to the processor: every request passes it on the way in and on the way out."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from freshrank.prediction_log.model_log import give_id
from freshrank.processor.processor import Processor
from freshrank.processor.version_wait import BehindError, VersionWait
from freshrank.service.classification import classify
from freshrank.service.context import Context
from freshrank.service.interface import Answer, Call, Deliver, ModelSummary, Outcome
from freshrank.service.status import ModelMetadata
from freshrank.service.top_k import TopK, ranked_output
from freshrank.telemetry.metrics import Metrics
from freshrank.telemetry.request_log import RequestLog
from freshrank.telemetry.timeline import Timeline
from freshrank.telemetry.tracing import Trace
from session_group.errors import FreshrankError, RemoteError, UnavailableError, UnknownIdError
from session_group.request import Request, Sink
from session_group.tensors import Tensor, quote

if TYPE_CHECKING:
    from freshrank.processor.routing.dispatch import Routing

MAX_KNOWN_PEERS = 2**15

_log = logging.getLogger(__name__)


class Dispatcher:
    """Belongs to the processor's event loop. Only its sinks are called from other threads."""

    def __init__(self, processor: Processor, metrics: Metrics, trace: Trace | None = None) -> None:
        self.listening = self.draining = False
        self.timeline = Timeline()
        self._processor = processor
        self._metrics = metrics
        self._trace = trace
        self._request_log = RequestLog()
        self._version_wait = VersionWait(processor.newest_version, processor.hurry, self._release)
        self._defer: Callable[[Callable[[], None]], object] | None = None
        self._routing: Routing | None = None  # made for the first request to a route
        self._numbers = itertools.count()
        self._peers: dict[int, int] = {}
        self._older_peers: dict[int, int] = {}

    def submit(self, call: Call, sink: Sink, handle: object) -> Request | FreshrankError:
        """A request's way in. It gives a refusal, already counted, or a request whose way goes on in `_finish`."""
        request = self._request(call, sink, handle)
        return self._enter(request) or request

    def submit_all(
        self, calls: list[Call], sink: Sink, handle: object
    ) -> tuple[list[Request], list[tuple[Call, FreshrankError]]]:
        """As `submit`, but the usual calls to a model are queued together. It gives all requests, and the refusals.

        The data of a call that has a `span` is a view, which lasts only until its outcome is delivered.
        """
        requests: list[Request] = []
        left: list[Request] = []
        usual: defaultdict[str, list[Request]] = defaultdict(list)
        for call in calls:
            requests.append(request := self._request(call, sink, handle))
            is_alone = call.version is not None or call.priority or (call.min_version and self._is_behind(call))
            is_ranked_here = call.top is not None and (call.top.candidates or call.top.weights)
            (left if is_alone or is_ranked_here else usual[call.model]).append(request)
        for name, own in usual.items():
            model = None if name in self._processor.routes else self._processor.find(name)
            left += model.submit_all(own) if model else own
        _own_data(left)
        return requests, [(request.context.call, error) for request in left if (error := self._enter(request))]

    def _is_behind(self, call: Call) -> bool:
        model = self._processor.find(call.model)
        return model is None or (model.newest_version or 0) < call.min_version

    def _request(self, call: Call, sink: Sink, handle: object) -> Request:
        connection = self._peers.get(call.peer)
        if connection is None:
            connection = self._number(call.peer)
        context = Context(call, handle, call.model)
        request = Request(call.layout_key, call.data, sink, context, call.outputs, call.version, connection)
        request.deadline, request.priority, request.defer = call.deadline, call.priority, self._defer
        request.top, request.timeout_s = call.top, call.timeout_s
        return request

    def _enter(self, request: Request) -> FreshrankError | None:
        context: Context = request.context
        try:
            if (route := self._processor.routes.get(context.model)) is not None:
                (self._routing or self._open_routing()).choose(route, context)
            if not (context.call.min_version and self._version_wait.holds(request)):
                self._start(request)
        except Exception as error:
            return self._refuse(request, error)
        return None

    def _start(self, request: Request) -> None:
        """The model checks the inputs, pins a version and queues the request. A session runs it and calls its sink."""
        context: Context = request.context
        self._processor.submit(context.model, request, context.keep_inputs)

    def _finish(self, requests: list[Request], deliver: Deliver) -> None:
        """The way out, for the requests of one batch or for refused ones: check the answers, count them, reply."""
        outcomes: list[tuple[Call, Any, Outcome]] = []
        log = self._processor.prediction_log(requests[0].context.model)
        for request in requests:
            context: Context = request.context
            call, results = context.call, request.results
            if call.classes is not None and request.error is None:
                results = self._classified(request, call.classes)
            if call.top is not None and request.error is None and not call.top.candidates:
                request.error = _why_not_rankable(call.top, request.results)
            if log:
                give_id(context)
            if request.features:
                context.reply_parameters += request.features.reply_parameters
            if context.route and request.error is not None:
                request.error = _naming_model(request.error, context)
            outcome = request.error or Answer(
                call.ticket, request.version or 0, results, context.reply_parameters, context.reply_id
            )
            outcomes.append((call, context.handle, outcome))
        try:
            self._count(requests)
            if log:
                _own_data(requests)
                log.record(requests)
        finally:
            deliver(outcomes)
        if self._trace:
            self._trace(requests)

    def sink(self, deliver: Deliver) -> Sink:
        """A sink for `submit` that wakes the loop once a batch, and gives the outcomes to `deliver` there."""
        loop, own_thread, finish = asyncio.get_running_loop(), threading.get_ident(), self._finish
        self._defer = loop.call_soon

        def sink(requests: list[Request]) -> None:
            if threading.get_ident() == own_thread and requests[0].batch_rows:
                finish(requests, deliver)
                return
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits for these
                loop.call_soon_threadsafe(finish, requests, deliver)

        return sink

    def count_refusal(self, model: str, kind: str, text: str, request_id: str) -> None:
        """For a request that a front end refused by itself."""
        cause = "overloaded" if kind == "unavailable" else kind
        self._metrics.traffic(model).failed(kind, cause)
        if found := self._processor.find(model):
            found.totals.of(None).failed(cause, 0)
        self._request_log.failed(model, request_id, cause, text)

    def why_not_live(self) -> str | None:
        return self._processor.why_not_live()

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "the server is shutting down"
        if not self.listening:
            return "the inference ports are not open yet"
        return self._processor.why_not_ready() or self._processor.why_not_live()

    def metadata(self, model: str, version: int | None) -> ModelMetadata:
        return self._processor.metadata(model, version)

    def check_layout(self, model: str, version: int | None, layout_key: bytes) -> None:
        self._processor.check_layout(model, version, layout_key)

    def example(self, model: str) -> tuple[Tensor, ...]:
        return self._processor.example(model)

    def summaries(self) -> list[ModelSummary]:
        return self._processor.summaries() + [route.summary() for route in self._processor.routes.values()]

    def max_batch_size(self, model: str) -> int:
        return found.max_batch_size if (found := self._processor.find(model)) else 0

    def control(self, model: str, load: bool) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._processor.order(model, load))

    def _classified(self, request: Request, counts: dict[str, int]) -> list[Tensor]:
        """The request keeps the model's own results, for the metrics and the log. It may get an error."""
        model = self._processor.find(request.context.model)
        try:
            if model is None:
                raise UnavailableError(f"model {quote(request.context.model)} was unloaded while the request ran")
            return classify(request.results, counts, model.max_batch_size > 0, model.labels)
        except FreshrankError as error:
            request.error = error.with_traceback(None)
            return []

    def _open_routing(self) -> "Routing":
        from freshrank.processor.routing.dispatch import Routing

        processor = self._processor
        self._routing = Routing(lambda name: processor.routes.get(name), self.sink, self._start_copy, processor.is_busy)
        return self._routing

    def _start_copy(self, request: Request) -> bool:
        """A shadow's way in. Whether its sink will be called."""
        try:
            self._start(request)
        except Exception as error:
            self._refuse(request, error)
            return False
        return True

    def _refuse(self, request: Request, error: Exception) -> FreshrankError:
        context: Context = request.context
        failure = as_failure(error, context.call.id)
        request.error = failure = _naming_model(failure, context) if context.route else failure
        self._count_failure(request, failure)
        if self._trace:
            self._trace([request])
        return failure

    def _release(self, request: Request) -> None:
        try:
            self._start(request)
        except Exception as error:
            raise as_failure(error, request.context.call.id) from None

    def _count(self, requests: list[Request]) -> None:
        """The requests are from one batch, or were refused."""
        live: list[Request] = []
        benchmark: list[Request] = []
        for request in requests:
            if request.error is None:
                (benchmark if request.context.call.benchmark else live).append(request)
            else:
                self._count_failure(request, request.error)
        now = time.monotonic()
        for answered in filter(None, (live, benchmark)):
            first: Context = answered[0].context
            self._metrics.traffic(first.model, answered is benchmark, first.shadow).answered(answered, now)
            if model := self._processor.find(first.model):
                model.totals.of(answered[0].version).answered(answered, now)
            if self._routing and answered is live:
                self._routing.answered(answered, now)
            for recording in self.timeline.recordings:
                recording.add(answered, now)
            for request in answered if self._request_log.every_request else ():
                self._request_log.answered(request, now)

    def _count_failure(self, request: Request, error: FreshrankError) -> None:
        context: Context = request.context
        call, cause = context.call, error.kind
        if isinstance(error, RemoteError):
            cause = "remote_store"
        elif cause == "unavailable":
            serving = self._processor.is_serving(context.model)
            cause = "behind" if isinstance(error, BehindError) else "overloaded" if serving else "not_ready"
        elif cause == "deadline" and request.abandoned:
            cause = "abandoned"
        elif isinstance(error, UnknownIdError):
            cause = "unknown_id"
        self._metrics.traffic(context.model, call.benchmark, context.shadow).failed(error.kind, cause)
        if model := self._processor.find(context.model):
            model.totals.of(request.version).failed(cause, time.monotonic() - call.received)
        if self._routing and context.route and not call.benchmark:
            self._routing.failed(request, error.kind, cause)
        self._request_log.failed(context.model, call.id, cause, error)

    def _number(self, peer: int) -> int:
        """Numbers connections in order of arrival. One that stays in use keeps its number as the table turns over."""
        if len(self._peers) >= MAX_KNOWN_PEERS:
            self._older_peers, self._peers = self._peers, {}
        number = self._older_peers.get(peer)
        return self._peers.setdefault(peer, next(self._numbers) if number is None else number)


def _own_data(requests: list[Request]) -> None:
    for request in requests:
        if (call := request.context.call).span:
            request.data = call.data = bytes(call.data)
            call.span = None


def _why_not_rankable(top: TopK, results: list[Tensor]) -> FreshrankError | None:
    try:
        ranked_output(top, results)
    except FreshrankError as error:
        return error.with_traceback(None)
    return None


def _naming_model(error: FreshrankError, context: Context) -> FreshrankError:
    """The caller named only the route. It makes a copy, since a batch's requests may share one error."""
    named, role = error.without_frames(), "a shadow" if context.shadow else "an arm"
    named.args = (f"{error} (model {quote(context.model)} is {role} of route {quote(context.route)})",)
    return named


def as_failure(error: Exception, request_id: str = "") -> FreshrankError:
    """What the caller is told. An error that nobody meant to raise is logged, and its text stays in the log."""
    if isinstance(error, FreshrankError):
        return error.with_traceback(None)  # the frames hold the request's data
    _log.error("a request failed unexpectedly", exc_info=error, extra={"fields": {"request_id": request_id}})
    return FreshrankError(f"internal error ({type(error).__name__}); the server's log has the details")
