"""The HTTP port. Inference is a bare ASGI route, in front of the FastAPI application that serves the rest."""

import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from freshrank.api import extensions, protocol
from freshrank.api.http import body as http_body
from freshrank.api.http.deeprec import route as deeprec
from freshrank.api.http.infer import InferRoute
from freshrank.api.http.openapi_pages import openapi_routes
from freshrank.api.http.probes import model_probe_routes, probe_routes
from freshrank.api.http.web import error_response, json_response, new_app
from freshrank.api.options import FrontEndSettings
from freshrank.config.access import ForbiddenError
from freshrank.service.interface import Service
from session_group.errors import FreshrankError, InvalidRequestError

_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")
# Every other path needs the bearer token, if there is one. The other protocols check it themselves.
_NO_BEARER = re.compile(r"/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready|/openapi\.json|/docs(/.*)?")
_Options = TypeVar("_Options")


class HttpApp:
    """`added` has the applications of other protocols, each under the prefix of its paths."""

    def __init__(self, service: Service, settings: FrontEndSettings, added: Mapping[str, ASGIApp]) -> None:
        self._token = settings.token
        self._infer = InferRoute(service, settings)
        self._protocols: dict[str, ASGIApp] = {deeprec.PREFIX: deeprec.DeepRecApp(service, settings), **added}
        self._other_routes = _other_routes(service, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _INFER.fullmatch(scope["path"])
        if route is None and (prefix := next(filter(scope["path"].startswith, self._protocols), None)):
            await self._protocols[prefix](scope, receive, send)
        elif route is None:
            try:
                if self._token is not None and not _NO_BEARER.fullmatch(scope["path"]):
                    self._token.check(dict(scope["headers"]).get(b"authorization"))
            except FreshrankError as error:
                await error_response(error)(scope, receive, send)
            else:
                await self._other_routes(scope, receive, send)
        elif scope["method"] != "POST":
            refusal = json_response({"error": f"inference takes POST, not {scope['method']}"}, 405, {"allow": "POST"})
            await refusal(scope, receive, send)
        else:
            await self._infer(route[1], route[2] or "", scope, receive, send)


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class _ControlRequest(msgspec.Struct):
    parameters: dict[str, msgspec.Raw] | None = None


async def _read_options(request: Request, kind: type[_Options], example: str) -> _Options:
    body = await http_body.read_options_body(request.receive, dict(request.scope["headers"]))
    try:
        return msgspec.json.decode(body.strip() or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body must be empty or like {example}: {error}") from None


def _other_routes(service: Service, settings: FrontEndSettings) -> FastAPI:
    app = new_app("/docs lists this port's routes; the status page and /metrics are on the admin port")
    app.include_router(probe_routes(service, settings.token))
    app.include_router(model_probe_routes(service, settings.token))
    app.include_router(openapi_routes(service, settings.token))

    @app.get("/v2")
    async def server_metadata() -> Response:
        return json_response(protocol.SERVER_METADATA)

    @app.post("/v2/repository/index")
    async def repository_index(request: Request) -> Response:
        asked = await _read_options(request, _IndexRequest, '{"ready": true}')
        return json_response(await extensions.repository_index(service, asked.ready))

    @app.post("/v2/repository/models/{model}/load")
    @app.post("/v2/repository/models/{model}/unload")
    async def control_model(model: str, request: Request) -> Response:
        if (origin := request.headers.get("origin")) and origin.partition("://")[2] != request.headers.get("host"):
            raise ForbiddenError("a page from another origin may not load or unload models")
        asked = await _read_options(request, _ControlRequest, '{"parameters": {}}')
        await extensions.control_model(service, model, request.scope["path"].endswith("/load"), asked.parameters or ())
        return json_response({})

    @app.get("/v2/models/stats")
    @app.get("/v2/models/{model}/stats")
    @app.get("/v2/models/{model}/versions/{version}/stats")
    async def statistics(request: Request) -> Response:
        model, version = (request.path_params.get(name, "") for name in ("model", "version"))
        return json_response(await extensions.statistics(service, model, version))

    @app.get("/v2/models/{model}/config")
    @app.get("/v2/models/{model}/versions/{version}/config")
    async def model_config(model: str, request: Request) -> Response:
        return json_response(await extensions.model_config(service, model, request.path_params.get("version", "")))

    @app.get("/v2/models/{model}")
    @app.get("/v2/models/{model}/versions/{version}")
    async def model_metadata(model: str, request: Request) -> Response:
        version = protocol.parse_version(request.path_params.get("version", ""))
        metadata = await service.metadata(model, version)
        return json_response(msgspec.structs.replace(metadata, version_labels={}, signature_names=()))

    return app
