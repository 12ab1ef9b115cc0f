"""The admin port, which the processor serves itself. Routes are plain functions, so they run off the event loop."""

from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from freshrank.api.http.web import json_response, new_app
from freshrank.telemetry.metrics import Metrics, Models
from session_group.errors import NotFoundError
from session_group.tensors import quote


def admin_app(models: Models, metrics: Metrics) -> FastAPI:
    app = new_app("this is the admin port, with /, /models and /metrics; the /v2/models routes are on the HTTP port")

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @app.get("/models")
    def all_models() -> Response:
        return json_response(models.status())

    @app.get("/models/{name}")
    def one_model(name: str) -> Response:
        for status in models.status():
            if status.name == name:
                return json_response(status)
        raise NotFoundError(f"there is no model {quote(name)}; /models lists those that there are")

    return app
