"""Plain ways to talk to a server and to watch it."""

import contextlib
import http.client
import json
import time
from typing import NamedTuple

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD, decode_reply, encode_request
from freshrank_client._targets import channel_options
from session_group.tensors import DTYPES, datatype_of

TIMEOUT_S = 60
STREAM_METHOD = f"/{messages.SERVICE}/ModelStreamInfer"
TRANSPORTS = ("http", "grpc", "stream")
CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        assert self.headers["content-type"] == "application/json"
        return json.loads(self.body, parse_constant=refuse)

    def outputs(self):
        assert self.status == 200, self.body
        return {output["name"]: output["data"] for output in self.json()["outputs"]}


def connect(address):
    return contextlib.closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S))


def read_reply(connection):
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def request(address, method, path, body=None, headers=None):
    with connect(address) as connection:
        connection.request(method, path, body, headers or {})
        return read_reply(connection)


def get(address, path):
    return request(address, "GET", path)


def post(server, model, body, headers=None):
    """`body` is a dict to send as JSON, bytes, or an iterator of chunks. No Content-Type is sent."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    return request(server.http, "POST", f"/v2/models/{model}/infer", body, headers)


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def rank_body(*ids):
    return {"inputs": [tensor("item_id", "INT64", [len(ids)], ids)]}


def channel(server):
    return grpc.insecure_channel(server.grpc, channel_options(server.grpc))


def grpc_refusal(server, message):
    """The status name and text with which a serialised ModelInfer request is refused."""
    with channel(server) as opened:
        try:
            opened.unary_unary(INFER_METHOD)(message, timeout=TIMEOUT_S)
        except grpc.RpcError as error:
            return error.code().name, error.details()
    raise AssertionError("the request was answered")


class Scrape:
    def __init__(self, server):
        families = text_string_to_metric_families(get(server.admin, "/metrics").body.decode())
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        found = [one.value for one in self.samples if one.name == name and labels.items() <= one.labels.items()]
        assert found, f"no sample of {name} with {labels}"
        return sum(found)

    def series(self):
        return {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def gateways_of(server):
    found = []
    for child in psutil.Process(server.pid).children():
        with contextlib.suppress(psutil.Error):
            if "freshrank.gateway" in child.cmdline():
                found.append(child)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def infer_message(model, inputs, request_id="", outputs=(), **parameters):
    """A serialised ModelInferRequest. Protobuf merges messages that are joined."""
    extra = messages.ModelInferRequest(id=request_id, outputs=[{"name": name} for name in outputs])
    fields = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
    for name, value in parameters.items():
        setattr(extra.parameters[name], fields[type(value)], value)
    return encode_request(model, inputs) + extra.SerializeToString()


class Outcome(NamedTuple):
    code: str  # gRPC's name for it, on every transport
    error: str = ""
    outputs: dict | None = None
    version: int | None = None
    id: str | None = None


def read_answer(reply):
    prediction = decode_reply(reply)
    return Outcome("OK", "", dict(prediction), prediction.version, messages.ModelInferResponse.FromString(reply).id)


def read_streamed(reply):
    message = messages.ModelStreamInferResponse.FromString(reply)
    if not message.error_message:
        return read_answer(message.infer_response.SerializeToString())
    code = message.infer_response.parameters["error_code"].string_param
    return Outcome(code, message.error_message, id=message.infer_response.id)


def infer(server, transport, model, inputs, request_id="", outputs=(), **parameters):
    """One request, on a connection of its own, over one of `TRANSPORTS`."""
    if transport == "http":
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        tensors = [tensor(name, datatype_of(one), one.shape, one.ravel().tolist()) for name, one in arrays.items()]
        body = {"id": request_id, "inputs": tensors, "outputs": [{"name": name} for name in outputs]}
        reply = post(server, model, body | {"parameters": parameters})
        answer = reply.json()
        if reply.status != 200:
            return Outcome(CODES[reply.status], answer["error"])
        results = {
            one["name"]: np.array(one["data"], DTYPES[one["datatype"]]).reshape(one["shape"])
            for one in answer["outputs"]
        }
        return Outcome("OK", "", results, int(answer["model_version"]), answer["id"])
    message = infer_message(model, inputs, request_id, outputs, **parameters)
    with channel(server) as opened:
        if transport == "stream":
            (reply,) = opened.stream_stream(STREAM_METHOD)(iter([message]), timeout=TIMEOUT_S)
            return read_streamed(reply)
        try:
            return read_answer(opened.unary_unary(INFER_METHOD)(message, timeout=TIMEOUT_S))
        except grpc.RpcError as error:
            return Outcome(error.code().name, error.details())


def check_health(opened, name):
    reply = health_pb2_grpc.HealthStub(opened).Check(health_pb2.HealthCheckRequest(service=name), timeout=TIMEOUT_S)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)
