"""Where every gRPC call arrives, from either transport: checks its token and passes it to its method."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from freshrank.api.grpc import health, reflection, status
from freshrank.api.grpc.added_protocol import AddedProtocol, Arrival
from freshrank.api.grpc.budget import Budget
from freshrank.api.grpc.codec import GrpcDecoder
from freshrank.api.grpc.inference import Inference, InferStream
from freshrank.api.grpc.questions import Questions
from freshrank.api.grpc.stream import Stream
from freshrank.api.grpc.transport import Method, Problem, Transport, UnaryRequest
from freshrank.api.options import FrontEndSettings
from freshrank.config.access import UnauthenticatedError
from freshrank.service.interface import Service, TraceHeaders
from freshrank_client._messages import SERVICE
from session_group.errors import DeadlineError, FreshrankError, InvalidRequestError, TooLargeError, UnavailableError

# The limit for requests that only name things. Some need no token, and a watch passes its name on again and again.
MAX_QUESTION_BYTES = 2**12

_INFER, _ADDED_INFER, _STREAM_INFER, _WATCH = range(4)  # their places in `methods`
_PROBES = ("ServerLive", "ServerReady", "ModelReady")


class GrpcHandlers:
    """The `Handlers` of `transport.py`."""

    def __init__(
        self,
        service: Service,
        settings: FrontEndSettings,
        transport: Transport,
        decoder: GrpcDecoder,
        added: AddedProtocol,
    ):
        self._added = added
        self._transport, self._token, self._limits = transport, settings.token, settings.limits
        self._closing = asyncio.Event()
        self._budget = Budget(transport, settings.limits.max_bytes_in_flight)
        self._inference = Inference(service, transport, self._budget, decoder)
        self._health = health.Health(service, self._closing, settings.limits.max_connections)
        self._streams: dict[int, Stream] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._traces: dict[int, TraceHeaders] = {}  # from `traced` until the call itself comes

        questions = Questions(service)
        self._questions: dict[str, Callable[[bytes], Awaitable[Any]]] = {
            f"/{SERVICE}/ServerLive": questions.server_live,
            f"/{SERVICE}/ServerReady": questions.server_ready,
            f"/{SERVICE}/ModelReady": questions.model_ready,
            f"/{SERVICE}/ServerMetadata": questions.server_metadata,
            f"/{SERVICE}/ModelMetadata": questions.model_metadata,
            f"/{SERVICE}/ModelConfig": questions.model_config,
            f"/{SERVICE}/ModelStatistics": questions.statistics,
            f"/{SERVICE}/RepositoryIndex": questions.repository_index,
            f"/{SERVICE}/RepositoryModelLoad": questions.load_model,
            f"/{SERVICE}/RepositoryModelUnload": questions.unload_model,
        }
        self._questions |= added.questions
        self._checks = {
            f"/{health.SERVICE}/Check": self._health.check,
            f"/{health.SERVICE}/List": self._health.list_all,
        }
        self.methods = [
            Method(f"/{SERVICE}/ModelInfer", self._limits.max_request_bytes),
            Method(added.infer_path, self._limits.max_request_bytes),
            Method(f"/{SERVICE}/ModelStreamInfer", self._limits.max_request_bytes, True, True),
            Method(f"/{health.SERVICE}/Watch", MAX_QUESTION_BYTES, streams_replies=True),
            *(Method(path, MAX_QUESTION_BYTES) for path in (*self._questions, *self._checks)),
            *(Method(f"/{name}/ServerReflectionInfo", MAX_QUESTION_BYTES, True, True) for name in reflection.SERVICES),
        ]

    @property
    def held_bytes(self) -> int:
        return self._budget.held

    def traced(self, call_id: int, parent: bytes, state: bytes) -> None:
        self._traces[call_id] = parent, state

    def requests(self, requests: list[UnaryRequest]) -> None:
        infer, open_to_all, traces = self._inference.infer, self._token is None, self._traces
        for call_id, method, authorization, peer, left_s, message in requests:
            trace = traces.pop(call_id, None) if traces else None
            if not (open_to_all or self._admit(call_id, method, authorization)):
                continue
            if method == _INFER:
                infer(call_id, peer, left_s, message, trace)
            elif method == _ADDED_INFER:
                now = time.monotonic()
                arrival = Arrival(peer ^ self._inference.process, now, now + left_s, trace)
                self._start(call_id, self._infer_added(call_id, message, arrival))
            else:
                self._start(call_id, self._ask(call_id, method, message, self._token_error(authorization) is None))

    def opened(self, call_id: int, method: int, authorization: bytes | None, peer: int, left_s: float) -> None:
        trace = self._traces.pop(call_id, None)
        if not (self._admit(call_id, method, authorization) and self.methods[method].streams_requests):
            return
        if method == _STREAM_INFER:
            self._streams[call_id] = InferStream(self._inference, call_id, peer, left_s, trace, self._streams.pop)
        else:
            self._streams[call_id] = reflection.ReflectionStream(
                call_id, self._transport, self._budget, self._streams.pop, self._added.file
            )
        if self._closing.is_set():
            self.close()

    def message(self, call_id: int, message: bytes) -> None:
        if stream := self._streams.get(call_id):
            stream.receive(message)

    def half_closed(self, call_id: int) -> None:
        if stream := self._streams.get(call_id):
            stream.end()

    def sent(self, call_id: int, count: int) -> None:
        if stream := self._streams.get(call_id):
            stream.sent(count)

    def refused(self, call_id: int, method: int, problem: Problem) -> None:
        error = self._error_for(problem, method)
        if problem in ("Deadline", "NoRequest", "UnknownEncoding") or method > _STREAM_INFER:
            self.cancelled(call_id)
            status.finish(self._transport, call_id, error)
        elif stream := self._streams.get(call_id):
            stream.end(error)
        elif method < _STREAM_INFER:
            self._inference.refuse(call_id, error)

    def cancelled(self, call_id: int) -> None:
        if stream := self._streams.get(call_id):
            stream.close()
        elif task := self._tasks.get(call_id):
            task.cancel()
        else:
            self._inference.abandon(call_id)

    def close(self) -> None:
        """Ends streams and watches, which would otherwise stay open for the whole grace period and lose replies."""
        self._closing.set()
        for stream in list(self._streams.values()):
            stream.end(UnavailableError("the server is shutting down; unanswered requests were not run"))

    def _start(self, call_id: int, work: Coroutine[None, None, None]) -> None:
        self._tasks[call_id] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._tasks.pop(call_id))

    async def _infer_added(self, call_id: int, message: bytes, arrival: Arrival) -> None:
        try:
            reply = await self._added.infer(message, arrival, self._budget)
            self._budget.check_reply(len(reply))
        except Exception as error:
            return status.finish(self._transport, call_id, status.as_failure(error))
        return self._transport.reply([(call_id, reply)])

    async def _ask(self, call_id: int, method: int, message: bytes, trusted: bool) -> None:
        transport, path = self._transport, self.methods[method].path
        try:
            if method == _WATCH:
                await self._health.watch(message, trusted, lambda news: transport.send(call_id, [news]))
                return status.finish(transport, call_id, None)
            asking = self._checks[path](message, trusted) if path in self._checks else self._questions[path](message)
            return transport.reply([(call_id, (await asking).SerializeToString())])
        except Exception as error:
            return status.finish(transport, call_id, status.as_failure(error))

    def _admit(self, call_id: int, method: int, authorization: bytes | None) -> bool:
        """Refuses a call that lacks the token that it needs."""
        if (error := self._token_error(authorization)) is None:
            return True
        _, service, name = self.methods[method].path.split("/")
        if service in (health.SERVICE, *reflection.SERVICES) or name in _PROBES:
            return True
        self._transport.pause(call_id, True)
        if method <= _STREAM_INFER:
            self._inference.refuse(call_id, error)
        else:
            status.finish(self._transport, call_id, error)
        return False

    def _token_error(self, authorization: bytes | None) -> FreshrankError | None:
        try:
            if self._token is not None:
                self._token.check(authorization)
        except UnauthenticatedError as error:
            return error.without_frames()
        return None

    def _error_for(self, problem: Problem, method: int) -> FreshrankError:
        match problem:
            case "TooLarge":
                advice = "; see --max-request-bytes" if method <= _STREAM_INFER else ""
                limit = self.methods[method].max_message_bytes
                return TooLargeError(f"the request is over this call's limit of {limit} bytes{advice}")
            case "Malformed":
                return InvalidRequestError("a message is cut short, or is not compressed as its headers say")
            case "UnknownEncoding":
                return status.UnsupportedError("the request's grpc-encoding is not gzip, deflate or identity")
            case "NoRequest":
                return InvalidRequestError("the call carried no request")
            case "Slow":
                limit_s = self._limits.transfer_timeout_s
                return DeadlineError(f"the request did not arrive within {limit_s:g} s; see --transfer-timeout-s")
            case "Busy":
                return self._budget.refusal()
            case "Deadline":
                return DeadlineError("the call's deadline passed")
