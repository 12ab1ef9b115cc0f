"""`POST /api/predict/{model}`, the route of DeepRec's Processor behind PAI-EAS."""

import re
import time
from typing import Any, NamedTuple

from fastapi import Response
from starlette.types import Receive, Scope, Send

from freshrank.api import protocol
from freshrank.api.http import body as http_body
from freshrank.api.http.deeprec import codec as deeprec_codec
from freshrank.api.http.deeprec import signing as deeprec_signing
from freshrank.api.http.deeprec.outline import check_counts, read_outline
from freshrank.api.http.infer import answer_headers, answer_while_connected, id_for_log, send_response
from freshrank.api.http.large_bodies import LARGE_BYTES, fixed_bytes, run_for_size
from freshrank.api.http.web import json_response
from freshrank.api.options import FrontEndSettings
from freshrank.api.parameters import trace_headers
from freshrank.service.interface import Call, Service
from session_group.errors import FreshrankError, InvalidRequestError
from session_group.tensors import Layout

PREFIX = "/api/predict/"
MAX_KNOWN_MODELS = 4096
_ROUTE = re.compile(PREFIX + r"([^/]+)/?")


class _Names(NamedTuple):
    inputs: frozenset[str]
    outputs: frozenset[str]


class DeepRecApp:
    """Takes every path under `PREFIX`, and checks the token itself."""

    def __init__(self, service: Service, settings: FrontEndSettings) -> None:
        self._service, self._limits, self._token = service, settings.limits, settings.token
        self._tracing = settings.tracing
        self._names: dict[str, _Names] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_response(self._respond, scope, receive, send)

    async def _respond(self, scope: Scope, receive: Receive, hold: http_body.Hold) -> Response:
        route, headers = _ROUTE.fullmatch(scope["path"]), dict(scope["headers"])
        if route is None:
            return json_response({"error": f"the path must be {PREFIX}{{model}}"}, 404)
        if scope["method"] != "POST":
            return json_response({"error": f"prediction takes POST, not {scope['method']}"}, 405, {"allow": "POST"})
        model = route[1]
        logged_id = id_for_log(headers)
        try:
            if self._token is not None:
                deeprec_signing.check_caller(self._token, scope["path"], headers)
            body = await self._read(receive, headers, hold)
            if len(body) > LARGE_BYTES:
                await self._check_before_parsing(model, body, hold)
            request = await run_for_size(len(body), deeprec_codec.parse_request, body)
        except FreshrankError as error:
            await self._service.count_refusal(model, error, logged_id)
            raise
        names = self._names.get(model)
        try:
            return await self._predict(model, request, len(body), names, logged_id, scope)
        except InvalidRequestError:
            # A new export may have renamed `x` to `x:0`, or back.
            if names is None or await self._look_up(model) == names:
                raise
        return await self._predict(model, request, len(body), self._names.get(model), logged_id, scope)

    async def _read(self, receive: Receive, headers: dict[bytes, bytes], hold: http_body.Hold) -> bytes:
        encoding = headers.pop(b"content-encoding", b"").strip().lower()  # the digest is of the body as sent
        body = await http_body.read_body(receive, headers, self._limits.max_request_bytes, hold)
        if not await run_for_size(len(body), deeprec_signing.body_matches, headers, body):
            raise InvalidRequestError("header Content-MD5 is not the MD5 of the body")
        return await http_body.decompress(body, encoding, self._limits.max_request_bytes, hold)

    async def _check_before_parsing(self, model: str, body: bytes, hold: http_body.Hold) -> None:
        outline = await run_for_size(len(body), read_outline, body)
        layout = deeprec_codec.read_layout(outline, (await self._look_up(model)).inputs)
        await self._service.check_layout(model, None, layout.key)
        await run_for_size(len(body), check_counts, body, outline)
        hold(len(body) + 2 * fixed_bytes(layout))  # parsed, and then packed

    def _pack(self, request: Any, names: _Names) -> tuple[Layout, bytes]:
        layout = deeprec_codec.read_layout(request, names.inputs)
        data = deeprec_codec.pack_inputs(request, layout)
        protocol.check_string_lengths(layout, data, self._limits.max_string_bytes)
        return layout, data

    async def _predict(
        self, model: str, request: Any, size: int, names: _Names | None, logged_id: str, scope: Scope
    ) -> Response:
        peer, received = hash(scope["client"]), time.monotonic()
        try:
            names = names or await self._look_up(model)
            layout, data = await run_for_size(size, self._pack, request, names)
        except FreshrankError as error:
            await self._service.count_refusal(model, error, logged_id)
            raise
        wanted = {name: deeprec_codec.model_name_for(name, names.outputs) for name in request.output_filter}
        outputs = tuple(dict.fromkeys(wanted.values()))
        call = Call(model, None, outputs, layout.key, data, peer, received, logged_id)
        if self._tracing:
            call.trace = trace_headers(dict(scope["headers"]))
        answer = await answer_while_connected(self._service, call, scope)
        results = {tensor.name: tensor for tensor in answer.results}
        chosen = [(asked, results[name]) for asked, name in wanted.items()] if wanted else list(results.items())
        body = await run_for_size(sum(len(tensor.data) for _, tensor in chosen), deeprec_codec.encode_reply, chosen)
        return Response(body, 200, answer_headers(answer), "application/octet-stream")

    async def _look_up(self, model: str) -> _Names:
        metadata = await self._service.metadata(model, None)
        if len(self._names) >= MAX_KNOWN_MODELS:
            self._names.clear()
        inputs, outputs = (frozenset(one.name for one in tensors) for tensors in (metadata.inputs, metadata.outputs))
        names = self._names[model] = _Names(inputs, outputs)
        return names
