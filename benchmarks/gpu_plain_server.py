"""Plain `InferenceSession.run` behind grpcio, in several processes on one port. Each stops when its input closes."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import uvloop

from freshrank_client import _messages as messages
from session_group.backends import runtime
from session_group.backends.device import CUDA
from session_group.tensors import DTYPES, datatype_of


@contextmanager
def plain_server(model: Path, provider: str, processes: int) -> Iterator[str]:
    """Its address, once every process has loaded the model."""
    with ExitStack() as stack:

        def start(address: str) -> subprocess.Popen[str]:
            command = [sys.executable, "-m", __spec__.name, str(model), provider, address]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            return stack.enter_context(child)

        address = _address_of(start("127.0.0.1:0"))
        for child in [start(address) for _ in range(processes - 1)]:
            _address_of(child)
        yield address


def _address_of(child: subprocess.Popen[str]) -> str:
    assert child.stdout
    if not (address := child.stdout.readline().strip()):
        raise RuntimeError(f"a plain server exited with status {child.wait()}")
    return str(address)


def _open(model: str, provider: str) -> Any:
    import onnxruntime  # after the engine, which turns its telemetry off

    if provider == CUDA:
        with redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model, runtime.session_options(), providers=[provider])
    if provider not in session.get_providers():
        sys.exit(f"ONNX Runtime could not start its {provider}")
    return session


async def _main(model: str, provider: str, address: str) -> None:
    session = _open(model, provider)
    names = [output.name for output in session.get_outputs()]

    async def infer(body: bytes, context: object) -> bytes:
        request, reply = messages.ModelInferRequest.FromString(body), messages.ModelInferResponse()
        feeds = {
            tensor.name: np.frombuffer(data, DTYPES[tensor.datatype]).reshape(tensor.shape)
            for tensor, data in zip(request.inputs, request.raw_input_contents, strict=True)
        }
        for name, array in zip(names, session.run(names, feeds), strict=True):
            reply.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
            reply.raw_output_contents.append(array.tobytes())
        return bytes(reply.SerializeToString())

    async def metadata(body: bytes, context: object) -> bytes:
        return b""

    methods = {"ModelInfer": infer, "ModelMetadata": metadata}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    service = grpc.method_handlers_generic_handler(messages.SERVICE, handlers)
    server = grpc.aio.server(handlers=[service], options=[("grpc.so_reuseport", 1)])
    port = server.add_insecure_port(address)
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    uvloop.run(_main(*sys.argv[1:]))
