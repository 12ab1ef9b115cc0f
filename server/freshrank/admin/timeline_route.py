"""The admin action that records a timeline."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from freshrank.api.http.web import json_response
from freshrank.telemetry.timeline import Recording, Timeline
from session_group.errors import InvalidRequestError


class _Query(Struct, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=10_000)] = 100
    every: Annotated[int, Meta(ge=1, le=10**6)] = 1
    model: str = ""
    id_prefix: str = ""
    timeout_s: Annotated[float, Meta(gt=0, le=300)] = 10


def timeline_route(timeline: Timeline) -> APIRouter:
    routes = APIRouter()

    @routes.post("/timeline")
    async def record(request: Request) -> Response:
        try:
            query = msgspec.convert(dict(request.query_params), _Query, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"{error}; the query takes {', '.join(_Query.__struct_fields__)}") from None
        recording = Recording(query.count, query.every, query.model, query.id_prefix)
        return json_response(await timeline.record(recording, query.timeout_s))

    return routes
