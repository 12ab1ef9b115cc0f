"""The status page: the files beside this one, and the figures that they poll."""

import time
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Response

import freshrank
from freshrank.api.http.web import json_response
from freshrank.telemetry.metrics import Metrics, Models
from freshrank.telemetry.traffic import BOUNDS_S, Traffic
from session_group.errors import NotFoundError
from session_group.tensors import quote

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def page_routes(models: Models, metrics: Metrics, needs_token: bool) -> APIRouter:
    routes, started_at = APIRouter(), time.time()
    assets = {
        file.name: (file.read_bytes(), kind)
        for file in files(__name__).iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }

    @routes.get("/page/data")
    def data() -> Response:
        statuses = models.status()
        traffic = [
            {
                "live": _counts(metrics.recorded(model.name, benchmark=False)),
                "benchmark": _counts(metrics.recorded(model.name, benchmark=True)),
            }
            for model in statuses
        ]
        about = {"version": freshrank.__version__, "needs_token": needs_token, "now": time.time()}
        about |= {"started_at": started_at, "unknown_model": _counts(metrics.recorded("", benchmark=False))}
        about |= {"bounds_s": BOUNDS_S, "models": statuses, "traffic": traffic, "routes": models.route_status()}
        return json_response(about, 200, _HEADERS)

    @routes.get("/page/{name}")
    def asset(name: str) -> Response:
        if name not in assets:
            raise NotFoundError(f"the status page has no file {quote(name)}")
        return Response(assets[name][0], 200, _HEADERS, assets[name][1])

    @routes.api_route("/", methods=["GET", "HEAD"])
    def index() -> Response:
        return asset("index.html")

    return routes


def _counts(traffic: Traffic) -> dict[str, Any]:
    total, answered = traffic.stages[0], traffic.outcomes["ok"]
    causes = {cause: count for cause, count in traffic.causes.items() if count}
    return {"answered": answered, "causes": causes, "buckets": list(total.counts)}
