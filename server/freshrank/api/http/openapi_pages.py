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
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Freshrank API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
</html>
"""
# The examples need the token, so the description is fetched again whenever one is entered or removed.
_START = """const thenReload = (action, system) => async (payload) => {
  action(payload);
  const token = system.getSystem().authSelectors.authorized().getIn(["token", "value"]);
  const reply = await fetch("openapi.json", {headers: token ? {authorization: `Bearer ${token}`} : {}});
  if (reply.ok) system.specActions.updateSpec(await reply.text());
};
const plugins = [() => ({statePlugins: {auth: {wrapActions: {authorize: thenReload, logout: thenReload}}}})];
SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null, tryItOutEnabled: true, plugins});
"""
_POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


def openapi_routes(service: Service, token: Token | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/openapi.json")
    async def description(request: Request) -> Response:
        examples = {}
        # The examples show the models' inputs, so they are left out for a caller who lacks the token.
        with contextlib.suppress(FreshrankError):
            summaries = await service.summaries() if may_see_models(request, token) else []
            for name in sorted(one.name for one in summaries if one.versions)[:MAX_EXAMPLE_MODELS]:
                with contextlib.suppress(FreshrankError):  # it may have stopped serving just now
                    examples[name] = await service.example(name)
        return json_response(describe_api(examples, token is not None))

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
