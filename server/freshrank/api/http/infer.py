"""The inference route, as bare ASGI."""

import time
from functools import partial

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from freshrank.api import protocol
from freshrank.api.http import body as http_body
from freshrank.api.http import codec as http_codec
from freshrank.api.http.web import error_status, error_text
from freshrank.api.options import FrontEndSettings
from freshrank.service.interface import MAX_LOGGED_ID_CHARACTERS, Answer, Call, Service
from session_group.errors import FreshrankError

_JSON_LENGTH = b"inference-header-content-length"
_JSON = (b"content-type", b"application/json")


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


class InferRoute:
    def __init__(self, service: Service, settings: FrontEndSettings) -> None:
        self._service, self._token = service, settings.token
        self._max_request_bytes = settings.limits.max_request_bytes
        self._decode = http_codec.HttpDecoder(settings.limits).decode

    async def __call__(self, model: str, version: str, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, (body, headers) = 200, await self._infer(model, version, scope, receive)
        except FreshrankError as error:
            status, body, headers = error_status(error), msgspec.json.encode({"error": error_text(error)}), [_JSON]
            if status == 401:
                headers.append((b"www-authenticate", b"Bearer"))
        except ClientDisconnect:
            return
        headers.insert(0, (b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _infer(
        self, model: str, version: str, scope: Scope, receive: Receive
    ) -> tuple[bytes, list[tuple[bytes, bytes]]]:
        headers = dict(scope["headers"])
        logged_id = headers.get(b"x-request-id", b"")[:MAX_LOGGED_ID_CHARACTERS].decode("latin-1")
        try:
            if self._token is not None:
                self._token.check(headers.get(b"authorization"))
            body = await http_body.read_body(receive, headers, self._max_request_bytes)
            received, peer = time.monotonic(), hash(scope["client"])
            header, data, request_id, parameters = self._decode(body, http_body.byte_count(headers, _JSON_LENGTH))
            logged_id = request_id[:MAX_LOGGED_ID_CHARACTERS] if request_id else logged_id
            number = protocol.parse_version(version)
            call = Call(model, number, header.outputs, header.layout.key, data, peer, received, logged_id)
            if parameters is not None:
                parameters.apply(call)
        except FreshrankError as error:
            await self._service.count_refusal(model, error, logged_id)
            raise
        answer = await answer_while_connected(self._service, call, scope)
        binary = parameters is not None and parameters.binary_output
        body, json_bytes = http_codec.encode_reply(call, request_id, header, binary, answer)
        body, encoding = http_body.compress(body, headers.get(b"accept-encoding", b""))
        reply_headers = [_JSON]
        if json_bytes is not None:
            reply_headers = [(b"content-type", b"application/octet-stream"), (_JSON_LENGTH, b"%d" % json_bytes)]
        if encoding is not None:
            reply_headers.append((b"content-encoding", encoding))
        return body, reply_headers
