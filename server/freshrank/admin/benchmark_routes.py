"""The benchmark endpoint, on the admin port."""

from fastapi import APIRouter, Request, Response

from freshrank.admin.self_benchmark import BusyError, SelfBenchmarks
from freshrank.api.http.web import json_response
from freshrank.loadgen.endpoint import parse_request

_LISTED = ("id", "state", "request", "started_at")


def benchmark_routes(benchmarks: SelfBenchmarks) -> APIRouter:
    routes = APIRouter(prefix="/benchmarks")

    @routes.post("")
    async def start(request: Request) -> Response:
        try:
            benchmark = benchmarks.start(parse_request(await request.body()))
        except BusyError as error:
            return json_response({"error": str(error)}, 409)
        return json_response(benchmark, 202, {"location": f"/benchmarks/{benchmark.id}"})

    @routes.get("")
    async def recent() -> Response:
        return json_response([{name: getattr(one, name) for name in _LISTED} for one in benchmarks.all()])

    @routes.get("/{id}")
    async def one(id: str) -> Response:
        return json_response(benchmarks.get(id))

    @routes.delete("/{id}")
    async def cancel(id: str) -> Response:
        return json_response(await benchmarks.cancel(id))

    return routes
