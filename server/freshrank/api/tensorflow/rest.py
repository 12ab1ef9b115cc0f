"""`/v1/models`, TensorFlow Serving's REST API, which is also version 1 of KServe's protocol."""

import re
import time
from typing import Any

from fastapi import Response
from google.protobuf import json_format
from starlette.types import Receive, Scope, Send

from freshrank.api import protocol
from freshrank.api.http import body as http_body
from freshrank.api.http.infer import answer_headers, answer_while_connected, id_for_log, send_response
from freshrank.api.http.large_bodies import LARGE_BYTES, fixed_bytes, run_for_size
from freshrank.api.http.web import json_response
from freshrank.api.options import FrontEndSettings
from freshrank.api.parameters import trace_headers
from freshrank.api.tensorflow import json_codec
from freshrank.api.tensorflow.model_spec import ModelSpec, check_signature, find_version, read_signatures, read_status
from freshrank.service.interface import Answer, Call, Service
from session_group.errors import FreshrankError, InvalidRequestError
from session_group.tensors import quote

PREFIX = "/v1/models"
_ROUTE = re.compile(
    PREFIX + r"/(?P<model>[^/]+?)(?:/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>:predict|/metadata)?/?"
)


class RestApp:
    """Takes every path under `PREFIX`, and checks the token itself."""

    def __init__(self, service: Service, settings: FrontEndSettings) -> None:
        self._service, self._limits, self._token = service, settings.limits, settings.token
        self._tracing = settings.tracing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_response(self._respond, scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, hold: http_body.Hold) -> Response:
        route = _ROUTE.fullmatch(scope["path"])
        if route and (scope["method"], route["action"]) == ("POST", ":predict"):
            response = await self._predict(route, scope, receive, hold)
            scope["state"]["connection"].reply_writer.join_next_two()
            return response
        return json_response(await self._describe(route, scope))

    async def _predict(self, route: re.Match[str], scope: Scope, receive: Receive, hold: http_body.Hold) -> Response:
        service, limits, model, headers = self._service, self._limits, route["model"], dict(scope["headers"])
        logged_id = id_for_log(headers)
        try:
            self._check_token(headers)
            body = await http_body.read_body(receive, headers, limits.max_request_bytes, hold)
            received, size = time.monotonic(), len(body)
            version = await find_version(service, _spec(route))
            metadata = await service.metadata(model, version)  # every time: a new export may have other datatypes
            request = await run_for_size(size, json_codec.read_request, body, metadata, limits.max_json_depth)
            del body
            check_signature(metadata, request.signature)
            if size > LARGE_BYTES:
                await service.check_layout(model, version, request.layout.key)
                hold(size + fixed_bytes(request.layout))
            data = await run_for_size(size, json_codec.pack_inputs, request, limits.max_string_bytes)
        except FreshrankError as error:
            await service.count_refusal(model, error, logged_id)
            raise
        request.columns.clear()
        call = Call(model, version, (), request.layout.key, data, hash(scope["client"]), received, logged_id)
        if self._tracing:
            call.trace = trace_headers(headers)
        answer = await answer_while_connected(service, call, scope)
        size, accepted = sum([len(tensor.data) for tensor in answer.results]), headers.get(b"accept-encoding", b"")
        return await run_for_size(size, _reply, answer, request.by_rows, accepted)

    async def _describe(self, route: re.Match[str] | None, scope: Scope) -> dict[str, Any]:
        self._check_token(dict(scope["headers"]))
        if (scope["method"], scope["path"].rstrip("/")) == ("GET", PREFIX):
            return {"models": sorted(model.name for model in await self._service.summaries() if model.versions)}
        if route is None or scope["method"] != "GET" or route["action"] == ":predict":
            raise InvalidRequestError(
                f"{scope['method']} {quote(scope['path'])} is not served; the routes are POST {PREFIX}/NAME:predict, "
                f"GET {PREFIX}/NAME and GET {PREFIX}/NAME/metadata"
            )
        spec = _spec(route)
        if route["action"] is None:  # KServe's callers read the name and `ready`
            return _as_json(await read_status(self._service, spec)) | {"name": spec.name, "ready": True}
        version, signatures = await read_signatures(self._service, spec)
        return {
            "model_spec": {"name": spec.name, "signature_name": "", "version": str(version)},
            "metadata": {"signature_def": _as_json(signatures)},
        }

    def _check_token(self, headers: dict[bytes, bytes]) -> None:
        if self._token is not None:
            self._token.check(headers.get(b"authorization"))


def _spec(route: re.Match[str]) -> ModelSpec:
    return ModelSpec(route["model"], protocol.parse_version(route["version"] or ""), route["label"])


def _reply(answer: Answer, by_rows: bool, accepted: bytes) -> Response:
    body, encoding = http_body.compress(json_codec.encode_reply(answer.results, by_rows), accepted)
    headers = answer_headers(answer) | ({"content-encoding": encoding.decode()} if encoding else {})
    return Response(body, 200, headers, "application/json")


def _as_json(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
