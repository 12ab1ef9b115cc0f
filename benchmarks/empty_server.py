"""A gRPC server whose handler does nothing: the cost of the transport alone. It stops when its input closes."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import uvloop

from freshrank_client._codec import INFER_METHOD


@contextmanager
def empty_server() -> Iterator[tuple[int, str]]:
    """Its process id and address."""
    with subprocess.Popen(
        [sys.executable, "-m", __spec__.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        yield child.pid, child.stdout.readline().decode().strip()


async def _main() -> None:
    async def answer(request: bytes, context: object) -> bytes:
        return b""

    _, service, method = INFER_METHOD.split("/")
    handlers = {method: grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"127.0.0.1:{port}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    uvloop.run(_main())
