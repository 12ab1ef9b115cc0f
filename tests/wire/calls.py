"""Plain ways to talk to a server and to watch it."""

import contextlib
import http.client
import json
import time
from typing import NamedTuple

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from freshrank_client._client import channel_options
from freshrank_client._codec import INFER_METHOD

TIMEOUT_S = 60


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
