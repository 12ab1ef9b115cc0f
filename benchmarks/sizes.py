"""The `sizes` part of the overload benchmark. Its model is light, so that decoding and lookups are most of the cost."""

import http.client
import json
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import harness
from benchmarks.harness import Arrays
from freshrank import Publisher
from freshrank.runtime.launch import launch
from freshrank_client._codec import INFER_METHOD, _to_wire, encode_request
from freshrank_client._targets import channel_options

_MODEL = "sizes"
_ROWS, _WIDTH, _DENSE = 4096, 16, 13
_DATATYPES = {"item": "BYTES", "history": "INT64", "dense": "FP32"}
_TIMEOUT_S = 60


class Size(NamedTuple):
    candidates: int = 128
    history: int = 100
    key_bytes: int = 32


USUAL = Size()
LARGE = {name: USUAL._replace(**{name: 10 * value}) for name, value in USUAL._asdict().items()}


def publish_model(root: Path) -> Path:
    """Items have string keys of both lengths, and the user is the mean of a history."""
    shapes = {"items": (2 * _ROWS, _WIDTH), "seen": (_ROWS, _WIDTH), "head": (2 * _WIDTH + _DENSE, 1)}
    random = np.random.default_rng(0)
    weights = [numpy_helper.from_array(random.standard_normal(s, np.float32), name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Gather", ["items", "item"], ["x"]),
        helper.make_node("Gather", ["seen", "history"], ["h"]),
        helper.make_node("ReduceMean", ["h"], ["u"], axes=[1], keepdims=0),
        helper.make_node("Concat", ["u", "x", "dense"], ["joined"], axis=1),
        helper.make_node("MatMul", ["joined", "head"], ["score"]),
    ]
    inputs = [
        helper.make_tensor_value_info("item", TensorProto.INT64, ["batch"]),
        helper.make_tensor_value_info("history", TensorProto.INT64, ["batch", "length"]),
        helper.make_tensor_value_info("dense", TensorProto.FLOAT, ["batch", _DENSE]),
    ]
    score = helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch", 1])
    graph, export = helper.make_graph(nodes, _MODEL, inputs, [score], weights), root / f"{_MODEL}.onnx"
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), export)
    keys = [str(row).zfill(size.key_bytes) for size in (USUAL, LARGE["key_bytes"]) for row in range(_ROWS)]
    with Publisher(root / _MODEL) as publisher:
        publisher.publish(export, keys={"item": keys})
    return root / _MODEL


def make_request(size: Size) -> Arrays:
    random = np.random.default_rng(0)
    items = [str(row).zfill(size.key_bytes) for row in random.integers(_ROWS, size=size.candidates)]
    return {
        "item": np.array(items, object),
        "history": random.integers(_ROWS, size=(1, size.history)),
        "dense": random.standard_normal((size.candidates, _DENSE), np.float32),
    }


def http_body(request: Arrays, binary: bool) -> tuple[bytes, dict[str, str]]:
    raw = {name: _to_wire(name, array) for name, array in request.items()} if binary else {}
    tensors = [
        {"name": name, "datatype": _DATATYPES[name], "shape": array.shape}
        | ({"parameters": {"binary_data_size": len(raw[name])}} if binary else {"data": array.ravel().tolist()})
        for name, array in request.items()
    ]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": binary}}).encode()
    return b"".join([head, *raw.values()]), {"Inference-Header-Content-Length": str(len(head))} if binary else {}


def post(connection: http.client.HTTPConnection, body: bytes, headers: dict[str, str]) -> None:
    connection.request("POST", f"/v2/models/{_MODEL}/infer", body, headers)
    reply = (response := connection.getresponse()).read()
    if response.status != 200:
        raise RuntimeError(f"a call failed: {reply!r}")


def server_cpu(pid: int, send: Callable[[], object], seconds: float) -> float:
    """For each call, with one in flight."""
    send()
    count, before, ends = 0, harness.cpu_seconds(pid), time.monotonic() + seconds
    while not count or time.monotonic() < ends:
        send()
        count += 1
    return (harness.cpu_seconds(pid) - before) / count


def measure(root: Path, rounds: int, seconds: float) -> list[dict[str, Any]]:
    with (
        launch(publish_model(root), "--device=cpu", overrides=["shared_inputs=history"]) as server,
        grpc.insecure_channel(server.grpc, channel_options(server.grpc)) as channel,
        closing(http.client.HTTPConnection(server.http, timeout=_TIMEOUT_S)) as connection,
    ):

        def prepare(transport: str, size: Size) -> tuple[int, Callable[[], object]]:
            if transport == "grpc":
                body = encode_request(_MODEL, make_request(size))
                return len(body), partial(channel.unary_unary(INFER_METHOD), body, timeout=_TIMEOUT_S)
            body, headers = http_body(make_request(size), binary=transport == "http binary")
            return len(body), partial(post, connection, body, headers)

        harness.await_loader_exit(server.pid)
        rows = []
        for transport in ("grpc", "http binary", "http json"):
            calls = {name: prepare(transport, size) for name, size in {"usual": USUAL, **LARGE}.items()}
            costs = [{n: server_cpu(server.pid, call[1], seconds) for n, call in calls.items()} for _ in range(rounds)]
            rows += [
                {
                    "transport": transport,
                    "ten_times": name,
                    "body_ratio": calls[name][0] / calls["usual"][0],
                    "usual_us": harness.median([one["usual"] for one in costs]) * 1e6,
                    "large_us": harness.median([one[name] for one in costs]) * 1e6,
                    "ratio": harness.median(ratios := [one[name] / one["usual"] for one in costs]),
                    "spread": harness.spread(ratios),
                }
                for name in LARGE
            ]
    return rows
