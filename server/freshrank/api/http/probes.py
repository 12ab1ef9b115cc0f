"""Liveness and readiness over HTTP. Both ports have them, so that a probe can pass an inference port that is full.

Probes need no token. But a reason can name models, versions and paths, so on a server that has a token, a caller
without it learns only yes or no.
"""

from fastapi import APIRouter, Request, Response

from freshrank.api import protocol
from freshrank.api.http.web import json_response
from freshrank.config.access import Token, UnauthenticatedError
from freshrank.service.interface import Service
from session_group.errors import NotFoundError, UnavailableError


def may_see_models(request: Request, token: Token | None) -> bool:
    try:
        if token is not None:
            token.check(dict(request.scope["headers"]).get(b"authorization"))
    except UnauthenticatedError:
        return False
    return True


def probe_routes(service: Service, token: Token | None) -> APIRouter:
    routes = APIRouter()

    def answer(request: Request, state: str, reason: str | None) -> Response:
        if not reason:
            return json_response({state: True})
        return json_response({state: False, "error": reason if may_see_models(request, token) else f"not {state}"}, 503)

    @routes.get("/v2/health/live")
    async def server_live(request: Request) -> Response:
        return answer(request, "live", await service.why_not_live())

    @routes.get("/v2/health/ready")
    async def server_ready(request: Request) -> Response:
        return answer(request, "ready", await service.why_not_ready())

    return routes


def model_probe_routes(service: Service, token: Token | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v2/models/{model}/ready")
    @routes.get("/v2/models/{model}/versions/{version}/ready")
    async def model_ready(model: str, request: Request) -> Response:
        try:
            await service.metadata(model, protocol.parse_version(request.path_params.get("version", "")))
        except (NotFoundError, UnavailableError) as error:
            if not may_see_models(request, token):
                return json_response({"name": model, "ready": False, "error": "not ready"}, 503)
            if isinstance(error, NotFoundError):
                raise
            return json_response({"name": model, "ready": False, "error": str(error)}, 503)
        return json_response({"name": model, "ready": True})

    return routes
