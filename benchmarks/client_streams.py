"""CPU time per prediction in the Python client and in the server, by plain calls and on streams.

    python benchmarks/client_streams.py

The model is one lookup and one small product, so that the transport is most of the cost. The ways take turns, and each
figure is the median of the rounds. `Client` has no streams; "blocking, stream" is the least that one could cost there.
"""

import asyncio
import queue
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import grpc
import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

from freshrank.runtime.launch import launch
from freshrank_client import AsyncClient, Client, _codec, _messages, _stream, _targets
from session_group.tensors import Array

Timer = AbstractContextManager[None]
ROUNDS, CALLS = 5, 1024
INPUTS = {"item_id": np.arange(128)}


def write_model(path: Path) -> None:
    weights = {"items": np.ones((128, 4), np.float32), "weights": np.ones((4, 1), np.float32)}
    graph = helper.make_graph(
        [helper.make_node("Gather", ["items", "item_id"], ["x"]), helper.make_node("MatMul", ["x", "weights"], ["y"])],
        "tiny",
        [helper.make_tensor_value_info("item_id", TensorProto.INT64, ["rows"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 1])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def blocking_calls(target: str, timed: Timer) -> None:
    with Client(target, connections=1) as client:
        client.predict("tiny", INPUTS)
        with timed:
            for _ in range(CALLS):
                client.predict("tiny", INPUTS)


def blocking_stream(target: str, timed: Timer) -> None:
    with grpc.insecure_channel(target, _targets.channel_options(target)) as channel:
        requests = queue.SimpleQueue[bytes | None]()
        replies = channel.stream_stream(_stream.METHOD)(iter(requests.get, None), timeout=120)

        def predict() -> None:
            requests.put(_codec.encode_request("tiny", INPUTS))
            _codec.decode_reply(_messages.StreamEnvelope.FromString(next(replies)).reply)

        predict()
        with timed:
            for _ in range(CALLS):
                predict()
        requests.put(None)


async def tasks(target: str, timed: Timer, count: int, streams: int) -> None:
    async def caller(calls: int) -> None:
        for _ in range(calls):
            await client.predict("tiny", INPUTS)

    async with AsyncClient(target, connections=1, streams=streams) as client:
        await caller(2)
        with timed:
            await asyncio.gather(*(caller(CALLS // count) for _ in range(count)))


def main() -> None:
    costs = defaultdict[str, list[Array]](list)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        def now() -> Array:
            return np.array([time.process_time(), sum(psutil.Process(server.pid).cpu_times()[:2])])

        start = now()
        yield
        costs[name].append((now() - start) / CALLS * 1e6)

    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "tiny.onnx"))
        with launch(path, "--gateways=0", "--device=cpu", f"--cache-dir={folder}/plans") as server:
            for _ in range(ROUNDS):
                blocking_calls(server.grpc, timed("blocking, calls"))
                blocking_stream(server.grpc, timed("blocking, stream"))
                for count in (1, 16):
                    for streams, way in enumerate(["calls", "stream"]):
                        asyncio.run(tasks(server.grpc, timed(f"asyncio x {count}, {way}"), count, streams))
    print(f"{'µs of CPU per prediction':26}{'client':>8}{'server':>8}")
    for name, rounds in costs.items():
        print(f"{name:26}" + "".join(f"{statistics.median(side):8.0f}" for side in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
