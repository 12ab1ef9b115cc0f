"""Single connections that never retry and know their own port, so that a lost request can be traced to a gateway."""

import http.client
import json
import threading
import time
from typing import NamedTuple

import grpc
import numpy as np
import psutil

from benchmarks.harness import Arrays
from freshrank_client._codec import INFER_METHOD, decode_reply, encode_request
from freshrank_client._targets import channel_options
from session_group.tensors import Array

LONGEST_CALL_S = 60
_HTTP_KINDS = {400: "invalid", 404: "not_found"}
_GRPC_KINDS = {"INVALID_ARGUMENT": "invalid", "NOT_FOUND": "not_found", "UNAVAILABLE": "broken"}
# Only the text tells overload from a model that is not ready or, on gRPC, from a broken connection.
_OVERLOAD_TEXTS = ("the model is overloaded", "the queue is full")
_connecting = threading.Lock()


class Answer(NamedTuple):
    version: int
    scores: Array


class Failure(NamedTuple):
    kind: str
    text: str


class HttpConnection:
    transport = "http"

    def __init__(self, address: str) -> None:
        self.opened_at = time.monotonic()
        self._connection = http.client.HTTPConnection(address, timeout=LONGEST_CALL_S)
        self._connection.connect()
        self._connection.auto_open = 0
        self.port: int = self._connection.sock.getsockname()[1]

    def send(self, model: str, inputs: Arrays, cut_short: bool) -> Answer | Failure:
        tensors = [{"name": n, "datatype": "INT64", "shape": a.shape, "data": a.tolist()} for n, a in inputs.items()]
        body = json.dumps({"inputs": tensors}).encode()
        try:
            self._connection.request("POST", f"/v2/models/{model}/infer", body[:-3] if cut_short else body)
            response = self._connection.getresponse()
            data = response.read()
        except TimeoutError as error:
            return Failure("unanswered", repr(error))
        except (OSError, http.client.HTTPException) as error:
            return Failure("broken", repr(error))
        if response.status != 200:
            return _failure(_HTTP_KINDS.get(response.status, str(response.status)), data.decode(errors="replace"))
        reply = json.loads(data)
        (output,) = reply["outputs"]
        return Answer(int(reply["model_version"]), np.array(output["data"], float).reshape(output["shape"]))

    def close(self) -> None:
        self._connection.close()


class GrpcConnection:
    transport = "grpc"

    def __init__(self, address: str) -> None:
        """gRPC does not tell a channel's port, so it is found as the one that is new to this process."""
        options = [*channel_options(address), ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
        with _connecting:
            for _ in range(10):
                self.opened_at, before = time.monotonic(), _ports_to(address)
                self._channel = grpc.insecure_channel(address, options)
                grpc.channel_ready_future(self._channel).result(LONGEST_CALL_S)
                if len(new := _ports_to(address) - before) == 1:
                    self.port = new.pop()
                    self._call = self._channel.unary_unary(INFER_METHOD)
                    return
                self._channel.close()
        raise RuntimeError("the port of a gRPC channel could not be found")

    def send(self, model: str, inputs: Arrays, cut_short: bool) -> Answer | Failure:
        body = encode_request(model, inputs)
        try:
            reply = decode_reply(self._call(body[:-3] if cut_short else body, timeout=LONGEST_CALL_S))
        except grpc.RpcError as error:
            code, text = error.code().name, error.details() or ""
            return _failure(_GRPC_KINDS.get(code, code), text)
        return Answer(reply.version, reply["score"])

    def close(self) -> None:
        self._channel.close()


def _failure(kind: str, text: str) -> Failure:
    return Failure("overload" if any(known in text for known in _OVERLOAD_TEXTS) else kind, text)


def _ports_to(address: str) -> set[int]:
    port = int(address.rpartition(":")[2])
    return {one.laddr.port for one in psutil.Process().net_connections("tcp") if one.raddr and one.raddr.port == port}
