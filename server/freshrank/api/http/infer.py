"""The inference route, as bare ASGI."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias
from urllib.parse import quote as escape

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from freshrank.api import protocol
from freshrank.api.http import body as http_body
from freshrank.api.http import codec as http_codec
from freshrank.api.http.large_bodies import LARGE_BYTES, fixed_bytes, run_for_size
from freshrank.api.http.web import error_response
from freshrank.api.options import FrontEndSettings
from freshrank.api.parameters import Parameters, trace_headers
from freshrank.service.interface import MAX_LOGGED_ID_CHARACTERS, Answer, Call, Service
from session_group.errors import FreshrankError, InvalidRequestError, UnavailableError
from session_group.tensors import DTYPES, pack_strings, quote

_JSON_LENGTH = b"inference-header-content-length"
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")

_Reply: TypeAlias = tuple[bytes, list[tuple[bytes, bytes]]]  # the body and the headers


async def send_response(
    respond: Callable[[Scope, Receive, http_body.Hold], Awaitable[Response]], scope: Scope, receive: Receive, send: Send
) -> None:
    """Sends what `respond` makes, or its refusal. The bytes that it holds are released first."""
    held = scope["state"]["connection"].request_bytes
    try:
        response = await respond(scope, receive, held.hold_request)
    except FreshrankError as error:
        response = error_response(error)
    except ClientDisconnect:
        return
    finally:
        held.release()
    await response(scope, receive, send)


def id_for_log(headers: dict[bytes, bytes]) -> str:
    return headers.get(b"x-request-id", b"")[:MAX_LOGGED_ID_CHARACTERS].decode("latin-1")


async def answer_while_connected(service: Service, call: Call, scope: Scope) -> Answer:
    """Runs a call, and abandons it if its connection closes first."""
    connection, answer = scope["state"]["connection"], service.infer(call)
    if connection.transport.is_closing():
        service.abandon(call)
    connection.when_lost = partial(service.abandon, call)
    try:
        return await answer
    finally:
        connection.when_lost = None
        del answer  # or its error, this frame and the request's data would form a cycle


def answer_headers(answer: Answer) -> dict[str, str]:
    """For a reply with no field for these. `served_by` becomes `served-by`, and text is escaped as in a URL."""
    headers = {"model-version": str(answer.version)}
    for name, value in answer.parameters:
        headers[escape(name.replace("_", "-"), safe="")] = escape(str(value), safe="")
    if answer.id:
        headers["x-request-id"] = escape(answer.id, safe="")
    return headers


class InferRoute:
    def __init__(self, service: Service, settings: FrontEndSettings) -> None:
        self._service, self._token, self._tracing = service, settings.token, settings.tracing
        self._max_request_bytes, self._triton_compatible = settings.limits.max_request_bytes, settings.triton_compatible
        self._decoder = http_codec.HttpDecoder(settings.limits)

    async def __call__(self, model: str, version: str, scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"]["connection"]
        held = connection.request_bytes
        try:
            body, headers = await self._infer(model, version, scope, receive, held.hold_request)
            status = 200
        except FreshrankError as error:
            refusal = error_response(error)
            status, body, headers = refusal.status_code, bytes(refusal.body), refusal.raw_headers
        except ClientDisconnect:
            return
        finally:
            held.release()
        connection.reply_writer.join_next_two()
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _infer(self, model: str, version: str, scope: Scope, receive: Receive, hold: http_body.Hold) -> _Reply:
        headers = dict(scope["headers"])
        logged_id = id_for_log(headers)
        try:
            if self._token is not None:
                self._token.check(headers.get(b"authorization"))
            body = await http_body.read_body(receive, headers, self._max_request_bytes, hold)
            received, peer = time.monotonic(), hash(scope["client"])
            number, json_bytes = protocol.parse_version(version), http_body.byte_count(headers, _JSON_LENGTH)
            if json_bytes == 0:
                body, json_bytes = await _with_header(self._service, model, number, body)
            if len(body) <= LARGE_BYTES:
                header, data, request_id, parameters = self._decoder.decode(body, json_bytes)
            else:
                header, data, request_id, parameters = await self._decode_large(model, number, body, json_bytes, hold)
            del body
            logged_id = request_id[:MAX_LOGGED_ID_CHARACTERS] if request_id else logged_id
            call = Call(model, number, header.outputs, header.layout.key, data, peer, received, logged_id)
            call.classes = header.classes
            if self._tracing:
                call.trace = trace_headers(headers)
            if parameters is not None:
                parameters.apply(call, self._triton_compatible)
        except FreshrankError as error:
            await self._service.count_refusal(model, error, logged_id)
            raise
        answer = await answer_while_connected(self._service, call, scope)
        binary = parameters is not None and parameters.binary_output
        size, accepted = sum([len(tensor.data) for tensor in answer.results]), headers.get(b"accept-encoding", b"")
        return await run_for_size(size, _encode, call, request_id, header, binary, answer, accepted)

    async def _decode_large(
        self, model: str, version: int | None, body: bytes, json_bytes: int | None, hold: http_body.Hold
    ) -> tuple[http_codec.Header, bytes, str | None, Parameters | None]:
        """Values that take parsing are parsed only once the model has accepted their shapes."""
        decoder, text_bytes = self._decoder, len(body) if json_bytes is None else json_bytes
        header, request_id, parameters = await run_for_size(text_bytes, decoder.read_header, body, json_bytes)
        if header.packed:
            return header, decoder.read_data(header, body, json_bytes), request_id, parameters
        try:
            await self._service.check_layout(model, version, header.layout.key)
        except (InvalidRequestError, UnavailableError):
            if parameters is None or not parameters.defers_layout:
                raise
        hold(len(body) + fixed_bytes(header.layout))
        data = await run_for_size(len(body), decoder.read_data, header, body, json_bytes)
        return header, data, request_id, parameters


async def _with_header(service: Service, model: str, version: int | None, data: bytes) -> tuple[bytes, int]:
    """Makes the bare bytes of a model's one input into a binary request. It also gives the length of the JSON."""
    inputs = (await service.metadata(model, version)).inputs
    refusal = "Inference-Header-Content-Length is 0, so the body must be the model's only input"
    if len(inputs) != 1:
        raise InvalidRequestError(f"{refusal}, but it has {len(inputs)}")
    name, datatype, shape = inputs[0].name, inputs[0].datatype, list(inputs[0].shape)
    if await service.max_batch_size(model):
        shape[:1] = [1]
    fixed = math.prod(size for size in shape if size != -1)
    if shape.count(-1) > 1 or not fixed:
        raise InvalidRequestError(f"{refusal}, and its length does not settle the shape {shape} of {quote(name)}")
    count, data = (1, pack_strings([data])) if datatype == "BYTES" else (len(data) // DTYPES[datatype].itemsize, data)
    tensor = {"name": name, "datatype": datatype, "shape": [count // fixed if size == -1 else size for size in shape]}
    header = msgspec.json.encode(
        {
            "inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}],
            "parameters": {"binary_data_output": True},
        }
    )
    return header + data, len(header)


def _encode(
    call: Call, request_id: str | None, header: http_codec.Header, binary: bool, answer: Answer, accepted: bytes
) -> _Reply:
    body, json_bytes = http_codec.encode_reply(call, request_id, header, binary, answer)
    body, encoding = http_body.compress(body, accepted)
    headers = [(b"content-length", b"%d" % len(body)), _JSON if json_bytes is None else _BINARY]
    if json_bytes is not None:
        headers.append((_JSON_LENGTH, b"%d" % json_bytes))
    if encoding is not None:
        headers.append((b"content-encoding", encoding))
    return body, headers
