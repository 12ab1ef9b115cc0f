"""The request parameters, on every transport."""

import asyncio
import json
import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import freshrank
from freshrank.api import protocol
from freshrank.api.grpc.codec import GrpcDecoder
from freshrank.api.http.codec import HttpDecoder
from freshrank.api.options import Limits
from freshrank.processor import version_wait
from freshrank.service.context import Context
from freshrank.service.interface import Call
from freshrank.service.top_k import TopK, best_positions, best_rows
from session_group.errors import InvalidRequestError
from session_group.request import Request
from session_group.tensors import Tensor
from tests.api import models
from tests.api.calls import Scrape, infer, infer_message, tensor

ONE = {"item_id": [1]}
X = np.array([[5, 1], [4, np.nan], [3, 7], [2, 7], [9, -np.inf]], np.float32)
IDS = np.array([[10], [-(2**63)], [12], [2**63 - 1], [14]])


@pytest.mark.parametrize(
    ("parameters", "positions"),
    [
        ({"top_k": 3}, [2, 3, 0]),
        ({"top_k": "99"}, [2, 3, 0, 4, 1]),
        ({"top_k": 2.0, "top_k_column": 0}, [4, 0]),
        ({"top_k": 5, "top_k_output": "id_out"}, [3, 4, 2, 0, 1]),
    ],
)
def test_top_k_returns_the_best_rows_of_every_output(server, transport, parameters, positions):
    x = X if transport != "http" else np.where(np.isfinite(X), X, [[0, 0], [0, -2], [0, 0], [0, 0], [0, -1]])
    outputs = infer(server, transport, "echo", {"id": IDS, "x": x.astype(np.float32)}, **parameters).outputs
    assert (outputs["top_k_positions"].dtype, outputs["top_k_positions"].tolist()) == (np.int64, positions)
    np.testing.assert_array_equal(outputs["x_out"], x[positions])
    np.testing.assert_array_equal(outputs["id_out"], IDS[positions])


def test_top_k_keeps_to_the_chosen_outputs_and_takes_no_candidates(server, transport):
    inputs = {"id": IDS[:2], "x": np.array([[0, 1], [0, 2]], np.float32)}
    by_another = infer(server, transport, "echo", inputs, outputs=["id_out"], top_k=1, top_k_output="x_out").outputs
    assert {name: array.tolist() for name, array in by_another.items()} == {
        "id_out": [[-(2**63)]],
        "top_k_positions": [1],
    }
    alone = infer(server, transport, "echo", inputs, outputs=["top_k_positions"], top_k=1).outputs
    assert list(alone) == ["top_k_positions"]
    empty = infer(server, transport, "ranker", {"item_id": np.empty(0, np.int64)}, top_k=3).outputs
    assert (empty["score"].shape, empty["top_k_positions"].shape) == ((0, 1), (0,))


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.floats(width=32), min_size=1, max_size=6), st.integers(1, 700), st.integers(1, 700))
def test_the_best_positions_are_those_of_a_plain_sort(values, rows, k):
    scores = np.random.default_rng(rows).choice(np.array(values, np.float32), rows)
    keys = [(1, 0) if math.isnan(score) else (0, -score) for score in scores.tolist()]
    assert best_positions(scores, k).tolist() == sorted(range(rows), key=keys.__getitem__)[:k]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_top_k_refuses_an_output_that_has_no_row_for_each_candidate(shape):
    results = [Tensor("score", "FP32", (2,), bytes(8)), Tensor("loss", "FP32", shape, bytes(4 * math.prod(shape)))]
    with pytest.raises(InvalidRequestError, match='output "loss" has shape'):
        best_rows(TopK(1), results)


def test_a_wrong_parameter_is_named_and_counted_as_invalid(server, transport):
    wrong = [
        ({"top_k": 0}, "top_k: "),
        ({"top_k": 1.5}, "top_k: "),
        ({"top_k": True}, "top_k: "),
        ({"top_k": 1, "top_k_column": 1}, "has 1 columns"),
        ({"top_k": 1, "top_k_output": "scroe"}, '"scroe" is not one of the outputs "score"'),
        ({"top_k_column": 0}, "needs the parameter top_k"),
        ({"timeout": -1}, "microseconds"),
        ({"priority": "high"}, "priority: "),
        ({"min_version": -2}, "min_version: "),
        ({"traffic": "mine"}, '"benchmark" or "live"'),
    ]
    before = Scrape(server).total("freshrank_requests_total", model="ranker", outcome="invalid")
    for parameters, text in wrong:
        outcome = infer(server, transport, "ranker", ONE, **parameters)
        assert (outcome.code, text in outcome.error) == ("INVALID_ARGUMENT", True), outcome
    assert Scrape(server).total("freshrank_requests_total", model="ranker", outcome="invalid") == before + len(wrong)
    assert infer(server, transport, "ranker", ONE, timeout=0, priority=0, min_version=1, colour="red").code == "OK"


def test_benchmark_traffic_is_counted_apart(server, transport):
    assert infer(server, transport, "ranker", ONE, traffic="benchmark").code == "OK"
    before = Scrape(server)
    infer(server, transport, "ranker", ONE, traffic="benchmark")
    after = Scrape(server)
    for traffic, rise in (("benchmark", 1), ("live", 0)):
        name = "freshrank_requests_total"
        assert after.total(name, traffic=traffic) - before.total(name, traffic=traffic) == rise


def test_timeouts_that_differ_share_one_parsed_layout(monkeypatch):
    parses, read_layout = [], protocol.read_layout
    monkeypatch.setattr(protocol, "read_layout", lambda inputs: parses.append(1) or read_layout(inputs))
    over_grpc, over_http = GrpcDecoder(Limits()), HttpDecoder(Limits())
    described = tensor("item_id", "INT64", [1], None) | {"parameters": {"binary_data_size": 8}}
    for seconds in (1, 2, 3):
        call, _ = over_grpc.decode(infer_message("m", ONE, timeout=seconds * 10**6, priority=seconds), 0, 10, 12.5)
        assert (call.deadline, call.priority) == (min(10 + seconds, 12.5), seconds)
        text = json.dumps({"inputs": [described], "parameters": {"timeout": seconds * 10**6}}).encode()
        assert over_http.decode(text + bytes(8), len(text))[3].timeout_s == seconds
    assert len(parses) == 2


def test_a_replica_that_is_behind_says_so(server, transport):
    outcome = infer(server, transport, "ranker", ONE, min_version=2)
    assert (outcome.code, "at version 1 here, below min_version 2" in outcome.error) == ("UNAVAILABLE", True)
    assert Scrape(server).total("freshrank_request_errors_total", model="ranker", cause="behind") >= 1
    assert infer(server, transport, "absent", ONE, min_version=2).code == "NOT_FOUND"


def test_min_version_never_answers_from_an_older_version(start, tmp_path):
    publisher = freshrank.Publisher(tmp_path / "live/ranker")
    publisher.publish(models.write_repository(tmp_path, export=models.ranker()) / "export/1/model.onnx")
    with start(tmp_path / "live", "--gateways=1") as server:
        for transport in ("http", "grpc", "stream"):
            version = publisher.update(rows={"items": ([1], np.ones((1, 4), np.float32))})
            while (outcome := infer(server, transport, "ranker", ONE, min_version=version)).code == "UNAVAILABLE":
                pass
            assert outcome.version == version


def test_a_held_request_runs_once_its_version_comes_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(version_wait, "MAX_WAIT_S", 60)
    monkeypatch.setattr(version_wait, "MAX_HELD_REQUESTS", 2)

    def request(min_version):
        call = Call("m", None, (), b"", b"", 0, time.monotonic(), min_version=min_version)
        return Request(b"", b"", None, Context(call, None, "m"))

    async def scenario():
        newest, released = {"m": 1}, asyncio.Queue()
        wait = version_wait.VersionWait(newest.get, lambda _: None, released.put_nowait)
        second, third = request(2), request(3)
        assert [wait.holds(one) for one in (request(1), third, second)] == [False, True, True]
        with pytest.raises(version_wait.BehindError):
            wait.holds(request(2))
        for newest["m"], expected in ((2, second), (3, third)):
            assert (await released.get(), released.empty()) == (expected, True)

    asyncio.run(scenario())
