"""The admin port, which the processor serves itself. Routes are plain functions, so they run off the event loop."""

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from starlette.types import ASGIApp

from freshrank.admin.benchmark_routes import benchmark_routes
from freshrank.admin.guard import AdminGuard
from freshrank.admin.page import page_routes
from freshrank.admin.self_benchmark import SelfBenchmarks
from freshrank.admin.timeline_route import timeline_route
from freshrank.api.http.probes import probe_routes
from freshrank.api.http.web import json_response, new_app
from freshrank.config.access import Token
from freshrank.processor.dispatcher import Dispatcher
from freshrank.processor.local_service import LocalService
from freshrank.service.route_status import RouteStatus
from freshrank.service.status import ModelStatus
from freshrank.telemetry.metrics import Metrics, Models
from session_group.errors import NotFoundError
from session_group.tensors import quote


def admin_app(
    models: Models,
    dispatcher: Dispatcher,
    metrics: Metrics,
    benchmarks: SelfBenchmarks,
    *,
    predict_token: Token | None,
    admin_token: Token | None,
    listens_on: str,
) -> ASGIApp:
    app = new_app("this is the admin port, with /, /models and /metrics; the /v2/models routes are on the HTTP port")
    app.include_router(_status_routes(models, metrics))
    app.include_router(probe_routes(LocalService(dispatcher), predict_token))
    app.include_router(timeline_route(dispatcher.timeline))
    app.include_router(benchmark_routes(benchmarks))
    app.include_router(page_routes(models, metrics, needs_token=admin_token is not None))
    return AdminGuard(app, admin_token, listens_on)


def _status_routes(models: Models, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @routes.get("/models")
    def all_models() -> Response:
        return json_response(models.status())

    @routes.get("/routes")
    def all_routes() -> Response:
        return json_response(models.route_status())

    @routes.get("/models/{name}")
    def one_model(name: str) -> Response:
        known: list[ModelStatus | RouteStatus] = [*models.route_status(), *models.status()]
        for status in known:
            if status.name == name:
                return json_response(status)
        raise NotFoundError(f"there is no model {quote(name)}; /models lists those that there are")

    return routes
