"""A real gRPC server that plays a replica, records its calls, and can be made to refuse or misbehave."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc

from freshrank_client import _messages as messages


class Call(NamedTuple):
    peer: str
    parameters: dict
    left_s: float
    time: float


class StandIn:
    """Answers any ModelInfer with one FP32 score, from `version`. It first fails with each status in `failures`."""

    def __init__(self, address="127.0.0.1:0", credentials=None):
        self.calls, self.failures, self.version, self.score, self.silent = [], [], 1, bytes(4), False
        self.pushback_ms = None  # the text of that trailer, on each arranged failure
        self.reason = "as arranged"
        self.served_by = ""  # if set, it plays a route
        self._server = grpc.server(ThreadPoolExecutor(64), options=[("grpc.so_reuseport", 0)])
        methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(messages.SERVICE, methods)])
        self.port = self._server.add_secure_port(address, credentials or grpc.insecure_server_credentials())
        self.address = f"{address.rpartition(':')[0]}:{self.port}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def _infer(self, message, context):
        request = messages.ModelInferRequest.FromString(message)
        parameters = {name: value.ListFields()[0][1] for name, value in request.parameters.items()}
        self.calls.append(Call(context.peer(), parameters, context.time_remaining(), time.monotonic()))
        if self.silent:
            ended = threading.Event()
            if context.add_callback(ended.set):
                ended.wait(120)
        if self.failures:
            if self.pushback_ms is not None:
                context.set_trailing_metadata([("grpc-retry-pushback-ms", self.pushback_ms)])
            context.abort(grpc.StatusCode[self.failures.pop(0)], self.reason)
        if parameters.get("min_version", 0) > self.version:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the model is below min_version")
        reply = messages.ModelInferResponse(
            model_version=request.model_version or str(self.version), raw_output_contents=[self.score]
        )
        reply.outputs.add(name="score", datatype="FP32", shape=[1])
        if self.served_by:
            reply.parameters["served_by"].string_param = self.served_by
        return reply.SerializeToString()
