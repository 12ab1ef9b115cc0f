"""Peers for the client's tests: replicas that answer as they are told, a name server, and each client as one API."""

import asyncio
import socket
import struct
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc

from freshrank_client import AsyncClient, Client
from freshrank_client import _messages as messages


class Replica:
    """Fails its next predictions with the statuses in `script`; for "silent" it does not answer."""

    def __init__(self, host="127.0.0.1", port=0):
        self.version, self.script, self.requests, self.peers, self.streamed = 1, deque(), [], set(), 0
        self.pushback_ms, self._stopped = None, threading.Event()
        methods = {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._call),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        handlers = [grpc.method_handlers_generic_handler(messages.SERVICE, methods)]
        self._server = grpc.server(ThreadPoolExecutor(32), handlers, options=[("grpc.so_reuseport", 0)])
        self.port = self._server.add_insecure_port(f"{host}:{port}")
        self.address = f"{host}:{self.port}"
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.stop(0).wait()

    def _answer(self, message, context):
        request = messages.ModelInferRequest.FromString(message)
        self.requests.append(request)
        self.peers.add(context.peer())
        status = self.script.popleft() if self.script else None
        if "min_version" in request.parameters and request.parameters["min_version"].int64_param > self.version:
            status = "UNAVAILABLE"
        return status, messages.ModelInferResponse(id=request.id, model_version=str(self.version))

    def _call(self, message, context):
        status, reply = self._answer(message, context)
        if status == "silent":
            self._stopped.wait(60)
        elif status:
            if self.pushback_ms is not None:
                context.set_trailing_metadata([("grpc-retry-pushback-ms", str(self.pushback_ms))])
            context.abort(grpc.StatusCode[status], "as told")
        return reply.SerializeToString()

    def _stream(self, requests, context):
        for message in requests:
            self.streamed += 1
            status, reply = self._answer(message, context)
            if status and status != "silent":
                reply.parameters["error_code"].string_param = status
                if self.pushback_ms is not None:
                    reply.parameters["retry_pushback_ms"].int64_param = self.pushback_ms
            if status != "silent":
                envelope = messages.ModelStreamInferResponse(infer_response=reply, error_message=status and "as told")
                yield envelope.SerializeToString()


@contextmanager
def name_server(addresses):
    """Its port. It gives the IPv4 `addresses`, as the list then stands, for any name."""

    def serve():
        while (received := ours.recvfrom(512))[0]:
            query, sender = received
            question = query[12 : query.index(0, 12) + 5]
            found = list(addresses) if question.endswith(b"\0\1\0\1") else []
            records = [b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 0, 4) + socket.inet_aton(one) for one in found]
            ours.sendto(
                query[:2] + struct.pack(">5H", 0x8580, 1, len(found), 0, 0) + question + b"".join(records), sender
            )

    with socket.socket(type=socket.SOCK_DGRAM) as ours:
        ours.bind(("127.0.0.1", 0))
        (thread := threading.Thread(target=serve)).start()
        try:
            yield ours.getsockname()[1]
        finally:
            ours.sendto(b"", ours.getsockname())
            thread.join()


class _Awaited:
    def __init__(self, client, loop):
        self._client, self._loop = client, loop

    def __getattr__(self, name):
        call = getattr(self._client, name)
        return lambda *args, **options: asyncio.run_coroutine_threadsafe(call(*args, **options), self._loop).result()


@contextmanager
def connector(kind):
    """A function that makes clients of one kind, whose calls all block. It closes them at the end."""

    def connect(target, **options):
        if kind == "blocking":
            client = Client(target, **options)
        else:
            client = _Awaited(AsyncClient(target, streams=2 * (kind == "streams"), **options), loop)
        stack.callback(client.close)
        return client

    with ExitStack() as stack:
        stack.callback((loop := asyncio.new_event_loop()).close)
        (thread := threading.Thread(target=loop.run_forever)).start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield connect
