"""The benchmark endpoint, on the admin port."""

from fastapi import APIRouter, Request, Response

from freshrank.admin.self_benchmark import Benchmark, BusyError, SelfBenchmarks
from freshrank.api.http.web import json_response
from freshrank.loadgen.endpoint import FieldError, parse_request

_LISTED = ("id", "state", "request", "started_at", "versions")
_SUMMARY = ("valid", "qps", "target_qps", "latency_ms", "latency_bound_ms")


def benchmark_routes(benchmarks: SelfBenchmarks) -> APIRouter:
    routes = APIRouter(prefix="/benchmarks")

    @routes.post("")
    async def start(request: Request) -> Response:
        try:
            benchmark = benchmarks.start(parse_request(await request.body()))
        except FieldError as error:
            return json_response({"error": str(error), "field": error.field}, 400)
        except BusyError as error:
            return json_response({"error": str(error)}, 409)
        return json_response(benchmark, 202, {"location": f"/benchmarks/{benchmark.id}"})

    @routes.get("")
    async def recent() -> Response:
        return json_response([_listed(one) for one in benchmarks.all()])

    @routes.get("/{id}")
    async def one(id: str) -> Response:
        return json_response(benchmarks.get(id))

    @routes.delete("/{id}")
    async def cancel(id: str) -> Response:
        return json_response(await benchmarks.cancel(id))

    return routes


def _listed(benchmark: Benchmark) -> dict[str, object]:
    summary = {name: getattr(benchmark.result, name) for name in _SUMMARY} if benchmark.result else None
    return {name: getattr(benchmark, name) for name in _LISTED} | {"result": summary}
