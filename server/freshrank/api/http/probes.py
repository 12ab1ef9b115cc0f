"""Liveness and readiness over HTTP. Both ports have them, so that a probe can pass an inference port that is full."""

from fastapi import APIRouter, Response

from freshrank.api.http.web import json_response
from freshrank.service.interface import Service


def probe_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v2/health/live")
    async def server_live() -> Response:
        reason = await service.why_not_live()
        return json_response({"live": False, "error": reason}, 503) if reason else json_response({"live": True})

    @routes.get("/v2/health/ready")
    async def server_ready() -> Response:
        reason = await service.why_not_ready()
        return json_response({"ready": False, "error": reason}, 503) if reason else json_response({"ready": True})

    return routes
