"""An Open Inference Protocol server that is not Freshrank, with a known delay and capacity, and ways to misbehave.

Its model `peer` takes `user` and `item` ids below 1000, with equal rows, and answers in typed contents or plain JSON.
"""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np

from freshrank_client import _messages as messages

IDS = 1000
INPUTS = [{"name": name, "datatype": "INT64", "shape": [-1]} for name in ("user", "item")]


class RefusedError(Exception):
    pass


def true_score(user, item):
    return (item / IDS).astype(np.float32)


@dataclass
class Peer:
    delay_s: object = 0  # a number, or a function of the call's number
    service_s: float = 0  # calls take turns for this long each
    fails: object = lambda number: False
    hangs: object = lambda number: False
    caches: object = lambda peer: False
    score: object = lambda peer, user, item: true_score(user, item)
    grpc: str = ""
    http: str = ""
    calls: int = 0
    in_flight: int = 0
    most_in_flight: int = 0
    seen: list = field(default_factory=list)  # the parameters and headers of the latest call

    def __post_init__(self):
        self.stopped, self._lock, self._free_at, self._cache = threading.Event(), threading.Lock(), 0, {}

    def infer(self, user, item):
        if len(user) != len(item) or max(user.max(), item.max()) >= IDS:
            raise RefusedError("the rows are unequal, or an id is out of range")
        key = user.tobytes() + item.tobytes()
        with self._lock:
            self.calls, self.in_flight = self.calls + 1, self.in_flight + 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            number = self.calls
            done = self._free_at = max(self._free_at, time.monotonic()) + self.service_s
        try:
            if self.fails(number):
                raise RefusedError("out of luck")
            if self.hangs(number):
                self.stopped.wait(120)
            if key in self._cache and self.caches(self):
                return self._cache[key]
            delay_s = self.delay_s(number) if callable(self.delay_s) else self.delay_s
            self.stopped.wait(max(0, done + delay_s - time.monotonic()))
            self._cache[key] = self.score(self, user, item)
            return self._cache[key]
        finally:
            with self._lock:
                self.in_flight -= 1


@contextmanager
def serving(**behaviour):
    peer = Peer(**behaviour)
    rpc, web = _grpc_server(peer), _http_server(peer)
    peer.grpc = f"grpc://127.0.0.1:{rpc.add_insecure_port('127.0.0.1:0')}/peer"
    peer.http = f"http://127.0.0.1:{web.server_port}/v2/models/peer"
    rpc.start()
    threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield peer
    finally:
        peer.stopped.set()
        rpc.stop(None).wait(30)
        web.shutdown()
        web.server_close()


def _grpc_server(peer):
    def metadata(data, context):
        if messages.ModelMetadataRequest.FromString(data).name != "peer":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such model")
        return messages.ModelMetadataResponse(name="peer", inputs=INPUTS).SerializeToString()

    def infer(data, context):
        request = messages.ModelInferRequest.FromString(data)
        parameters = {name: value.ListFields()[0][1] for name, value in request.parameters.items()}
        peer.seen = [parameters, dict(context.invocation_metadata())]
        raw = zip(request.inputs, request.raw_input_contents, strict=True)
        try:
            score = peer.infer(**{tensor.name: np.frombuffer(values, np.int64) for tensor, values in raw})
        except RefusedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        output = {"name": "score", "datatype": "FP32", "shape": score.shape, "contents": {"fp32_contents": score}}
        return messages.ModelInferResponse(outputs=[output]).SerializeToString()

    methods = {"ModelMetadata": metadata, "ModelInfer": infer}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    return grpc.server(ThreadPoolExecutor(256), [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)])


def _http_server(peer):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            self.answer(200, {"name": "peer", "inputs": INPUTS})

        def do_POST(self):
            try:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                peer.seen = [body.get("parameters", {}), dict(self.headers)]
                score = peer.infer(**{tensor["name"]: np.array(tensor["data"]) for tensor in body["inputs"]})
            except (RefusedError, ValueError) as error:
                return self.answer(400, {"error": str(error)})
            output = {"name": "score", "datatype": "FP32", "shape": score.shape, "data": score.tolist()}
            return self.answer(200, {"outputs": [output]})

        def answer(self, status, document):
            body = json.dumps(document).encode()
            self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

        def handle_error(self, *_):
            """A caller that gave up has closed its connection."""

    return Server(("127.0.0.1", 0), Handler)
