"""The HTTP port. Inference is a bare ASGI route, in front of the FastAPI application that serves the rest."""

import re
import time

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from freshrank.api import http_body, http_codec, protocol
from freshrank.api.web import error_response, json_response, new_app
from freshrank.service.interface import Call, Service
from freshrank.status import ModelMetadata
from session_group.errors import FreshrankError, UnavailableError

_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")
_JSON_LENGTH = b"inference-header-content-length"


class HttpApp:
    def __init__(self, service: Service, max_request_bytes: int) -> None:
        self._service = service
        self._max_request_bytes = max_request_bytes
        self._decode = http_codec.HttpDecoder().decode
        self._other_routes = _other_routes(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _INFER.fullmatch(scope["path"])
        if route is None:
            await self._other_routes(scope, receive, send)
        elif scope["method"] != "POST":
            refusal = json_response({"error": f"inference takes POST, not {scope['method']}"}, 405, {"allow": "POST"})
            await refusal(scope, receive, send)
        else:
            try:
                await self._infer(route[1], route[2] or "", scope, receive, send)
            except FreshrankError as error:
                await error_response(error)(scope, receive, send)
            except ClientDisconnect:
                return

    async def _infer(self, model: str, version: str, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            body = await http_body.read_body(receive, headers, self._max_request_bytes)
            received, peer = time.monotonic(), hash(scope["client"])
            header, data, request_id = self._decode(body, http_body.byte_count(headers, _JSON_LENGTH))
            call = Call(model, protocol.parse_version(version), header.outputs, header.layout.key, data, peer, received)
        except FreshrankError as error:
            await self._service.count_refusal(model, error)
            raise
        body, json_bytes = http_codec.encode_reply(model, request_id, header, await self._service.infer(call))
        body, encoding = http_body.compress(body, headers.get(b"accept-encoding", b""))
        reply_headers = [(b"content-length", b"%d" % len(body))]
        if json_bytes is None:
            reply_headers.append((b"content-type", b"application/json"))
        else:
            reply_headers += (b"content-type", b"application/octet-stream"), (_JSON_LENGTH, b"%d" % json_bytes)
        if encoding is not None:
            reply_headers.append((b"content-encoding", encoding))
        await send({"type": "http.response.start", "status": 200, "headers": reply_headers})
        await send({"type": "http.response.body", "body": body})


def _other_routes(service: Service) -> FastAPI:
    app = new_app()

    async def metadata_for(request: Request) -> ModelMetadata:
        version = protocol.parse_version(request.path_params.get("version", ""))
        return await service.metadata(request.path_params["model"], version)

    @app.get("/v2")
    async def server_metadata() -> Response:
        return json_response(protocol.SERVER_METADATA)

    @app.get("/v2/health/live")
    async def server_live() -> Response:
        return json_response({"live": True})

    @app.get("/v2/health/ready")
    async def server_ready() -> Response:
        reason = await service.why_not_ready()
        return json_response({"ready": False, "error": reason}, 503) if reason else json_response({"ready": True})

    @app.get("/v2/models/{model}")
    @app.get("/v2/models/{model}/versions/{version}")
    async def model_metadata(request: Request) -> Response:
        return json_response(await metadata_for(request))

    @app.get("/v2/models/{model}/ready")
    @app.get("/v2/models/{model}/versions/{version}/ready")
    async def model_ready(model: str, request: Request) -> Response:
        try:
            await metadata_for(request)
        except UnavailableError as error:
            return json_response({"name": model, "ready": False, "error": str(error)}, 503)
        return json_response({"name": model, "ready": True})

    return app
