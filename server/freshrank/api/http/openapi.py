"""The OpenAPI description of the HTTP port. It is written out, since inference does not pass through FastAPI."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from freshrank import __version__
from session_group.tensors import DTYPES, MAX_RANK, Tensor

_MAX_EXAMPLE_VALUES = 10_000
_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}
_ERRORS = {
    "400": "The request is wrong",
    "401": "The token is missing or wrong",
    "404": "No such model or version",
    "413": "The request is over a limit",
    "503": "Not ready, overloaded, or behind min_version; it may succeed later",
    "504": "The deadline passed before it ran",
}


def _object(required: str = "", **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required.split()}


def _list(items: Any, **more: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, **more}


def _whole(least: int, text: str = "") -> dict[str, Any]:
    return {"type": "integer", "minimum": least} | ({"description": text} if text else {})


def _named(schema: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema}"}


_DESCRIBED = {"name": _TEXT, "datatype": {"enum": list(DTYPES)}, "shape": _list(_whole(0), maxItems=MAX_RANK)}
_PORT = _object("name datatype shape", **_DESCRIBED | {"shape": _list(_whole(-1))})
_CONFIGURED_PORT = _object("name data_type dims", name=_TEXT, data_type=_TEXT, dims=_list(_whole(-1)))
_SCHEMAS = {
    "Tensor": _object(
        "name datatype shape data",
        **_DESCRIBED,
        data=_list({"type": ["number", "string", "boolean", "array"]}, description="Row-major: flat or nested"),
    ),
    "Parameters": _object(
        timeout=_whole(0, "The deadline, in microseconds; 0 for none"),
        priority=_whole(0, "1 is the highest; 0 is the usual one, 100"),
        top_k=_whole(1, "Return only the best rows, and the output top_k_positions"),
        top_k_output=_TEXT | {"description": "The output to rank by; by default the first float one"},
        top_k_column=_whole(0, "Its column to rank by; by default the last"),
        top_k_weights={"description": "Rank by a blend of outputs: an object from their names to weights"},
        candidates=_TEXT | {"description": "With top_k, rank every key of this feature set, and return top_k_keys"},
        candidates_filter={"description": "An object from stored columns to a value, a list, or a min and max"},
        min_version=_whole(0, "Answer only from this version or a later one"),
        traffic={"enum": ["live", "benchmark"]},
    ),
    "Request": _object(
        "inputs",
        id=_TEXT,
        inputs=_list(_named("Tensor")),
        outputs=_list(_object("name", name=_TEXT, parameters=_object(classification=_whole(0, "How many classes")))),
        parameters=_named("Parameters"),
    ),
    "Answer": _object(
        "model_name model_version outputs",
        id=_TEXT,
        model_name=_TEXT,
        model_version=_TEXT,
        outputs=_list(_named("Tensor")),
    ),
    "Metadata": _object(
        "name versions inputs outputs",
        name=_TEXT,
        versions=_list(_TEXT),
        platform=_TEXT,
        inputs=_list(_PORT),
        outputs=_list(_PORT),
    ),
    "Config": _object(
        "name max_batch_size input output",
        name=_TEXT,
        max_batch_size=_whole(0),
        input=_list(_CONFIGURED_PORT),
        output=_list(_CONFIGURED_PORT),
    ),
    "Statistics": _object(
        "model_stats",
        model_stats=_list(
            _object("name version", name=_TEXT, version=_TEXT, inference_count=_whole(0), execution_count=_whole(0))
        ),
    ),
    "Index": _list(_object("name version state reason", name=_TEXT, version=_TEXT, state=_TEXT, reason=_TEXT)),
    "Done": _object(),
    "Server": _object("name version extensions", name=_TEXT, version=_TEXT, extensions=_list(_TEXT)),
    "Live": _object("live", live=_FLAG),
    "Ready": _object("ready", ready=_FLAG),
    "Error": _object("error", error=_TEXT),
}


def describe_api(examples: Mapping[str, Sequence[Tensor]], needs_token: bool) -> dict[str, Any]:
    """Each model that has an example gets an inference route of its own."""
    paths: dict[str, Any] = {}
    for model, tensors in examples.items():
        if example := _example(tensors):
            body = _json(_named("Request"), example=example)
            paths[f"/v2/models/{quote(model)}/infer"] = {"post": _operation("Examples", "Score", "Answer", body)}
    for base, names in (("{model}", ["model"]), ("{model}/versions/{version}", ["model", "version"])):
        schemas = {"model": _TEXT | {"minLength": 1}, "version": _whole(0)}
        parameters = [{"name": name, "in": "path", "required": True, "schema": schemas[name]} for name in names]
        for end, method, operation in (
            ("/infer", "post", _operation("Models", "Score one request", "Answer", _json(_named("Request")))),
            ("", "get", _operation("Models", "Inputs, outputs and versions", "Metadata")),
            ("/ready", "get", _operation("Probes", "Whether the model serves", "Ready")),
            ("/config", "get", _operation("Models", "The configuration, as Triton's tools read it", "Config")),
            ("/stats", "get", _operation("Models", "Totals for the model", "Statistics")),
        ):
            paths[f"/v2/models/{base}{end}"] = {method: operation, "parameters": parameters}
    for action, text in (("load", "Load a model, or load it again"), ("unload", "Unload a model")):
        paths[f"/v2/repository/models/{{model}}/{action}"] = {
            "post": _operation("Server", f"{text}, under explicit model control", "Done"),
            "parameters": [{"name": "model", "in": "path", "required": True, "schema": _TEXT | {"minLength": 1}}],
        }
    only_ready = _json(_object(ready=_FLAG), example={"ready": False}) | {"required": False}
    paths |= {
        "/v2": {"get": _operation("Server", "The server's name, version and extensions", "Server")},
        "/v2/models/stats": {"get": _operation("Server", "Totals for every model", "Statistics")},
        "/v2/repository/index": {"post": _operation("Server", "Every model and version", "Index", only_ready)},
        "/v2/health/live": {"get": _operation("Probes", "Whether the server needs no restart", "Live")},
        "/v2/health/ready": {"get": _operation("Probes", "Whether traffic should be sent here", "Ready")},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Freshrank", "version": __version__, "description": "The Open Inference Protocol, v2."},
        "paths": paths,
        "components": {"schemas": _SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if needs_token else [],
    }


def _json(schema: Any, **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, **more}}}


def _operation(tag: str, summary: str, reply: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    responses = {"200": {"description": "Done", **_json(_named(reply))}}
    responses |= {status: {"description": text, **_json(_named("Error"))} for status, text in _ERRORS.items()}
    operation: dict[str, Any] = {"tags": [tag], "summary": summary, "responses": responses}
    if body is not None:
        operation["requestBody"] = {"required": True} | body
    return operation | ({"security": []} if tag == "Probes" else {})


def _example(tensors: Sequence[Tensor]) -> dict[str, Any] | None:
    if not tensors or sum(math.prod(tensor.shape) for tensor in tensors) > _MAX_EXAMPLE_VALUES:
        return None
    inputs = [
        {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "data": _values(tensor)}
        for tensor in tensors
    ]
    return {"id": "example", "inputs": inputs}


def _values(tensor: Tensor) -> list[Any]:
    values = tensor.array().ravel()
    if tensor.datatype == "BYTES":
        return [value.decode(errors="replace") for value in values]
    # By way of its text, an FP32 0.1 is shown as 0.1 and not as 0.10000000149.
    return [float(str(value)) if values.dtype.kind == "f" else value.item() for value in values]
