"""`/openapi.json`, and Swagger UI at `/docs` with its files served from here, so that it works with no internet."""

import contextlib
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from freshrank.api.http.openapi import describe_api
from freshrank.api.http.probes import may_see_models
from freshrank.api.http.web import json_response
from freshrank.config.access import Token
from freshrank.service.interface import Service
from session_group.errors import FreshrankError, NotFoundError
from session_group.tensors import quote

MAX_EXAMPLE_MODELS = 32

_ASSETS = ("swagger-ui.css", "swagger-ui-bundle.js")
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>Freshrank API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
_START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null, tryItOutEnabled: true});\n'
_POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


def openapi_routes(service: Service, token: Token | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/openapi.json")
    async def description(request: Request) -> Response:
        models = []
        # The examples show the models' inputs, so they are left out for a caller who lacks the token.
        with contextlib.suppress(FreshrankError):
            summaries = await service.summaries() if may_see_models(request, token) else []
            for name in sorted(one.name for one in summaries if one.versions)[:MAX_EXAMPLE_MODELS]:
                models.append(await service.metadata(name, None))
        return json_response(describe_api(models, token is not None))

    @routes.get("/docs")
    async def page() -> Response:
        return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY})

    @routes.get("/docs/{name}")
    async def asset(name: str) -> Response:
        if name == "start.js":
            return Response(_START, media_type="text/javascript")
        if name not in _ASSETS:
            raise NotFoundError(f"there is no file {quote(name)}")
        return FileResponse(str(files("fastapi_offline") / "static" / name))

    return routes
