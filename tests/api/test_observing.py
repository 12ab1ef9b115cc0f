"""Logs and the timeline."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank.telemetry import request_log
from tests.api.calls import TRANSPORTS, get, infer, post, request

ONE = {"item_id": [1]}


def test_json_logs_have_one_object_a_line_with_request_ids(start, one_model):
    awkward = 'a "quoted"\nid'
    with start(one_model, "--gateways=1", "--log-format=json", "--log-level=debug") as server:
        for transport in TRANSPORTS:
            infer(server, transport, "ranker", ONE, f"good {transport}")
            infer(server, transport, "ranker", {"item_id": [5000]}, f"{awkward} {transport}")
        infer(server, "grpc", "ranker", ONE, "undecodable", top_k=0)
        post(server, "ranker", b"{", {"X-Request-Id": "from a proxy"})
        events = [json.loads(line) for line in server.log().splitlines()]
    assert all({"time", "level", "logger", "message"} <= event.keys() for event in events)
    by_id = {event["request_id"]: event for event in events if "request_id" in event}
    for transport in TRANSPORTS:
        assert (by_id[f"good {transport}"]["version"], by_id[f"{awkward} {transport}"]["cause"]) == (1, "unknown_id")
    assert (by_id["undecodable"]["model"], by_id["from a proxy"]["cause"]) == ("ranker", "invalid")


def test_a_flood_of_failures_makes_few_lines_and_says_how_many_were_left_out(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "freshrank.requests")
    log = request_log.RequestLog()
    with monkeypatch.context() as patch:
        for second, count in ((1, 100), (2, 1)):
            patch.setattr(request_log.time, "monotonic", lambda second=second: second)
            for _ in range(count):
                log.failed("m", "id", "overloaded", "busy")
    assert len(caplog.records) == request_log.MAX_FAILURE_LINES_A_SECOND + 1
    assert caplog.records[-1].fields["unlogged_before"] == 100 - request_log.MAX_FAILURE_LINES_A_SECOND


def test_a_timeline_has_the_stages_of_the_chosen_requests(server):
    with ThreadPoolExecutor(1) as pool:
        path = "/timeline?count=3&every=2&model=ranker&id_prefix=chosen&timeout_s=50"
        recording, sent = pool.submit(request, server.admin, "POST", path), 0
        while not recording.done():
            infer(server, "grpc", "ranker", {"item_id": [1, 2]}, f"chosen {sent}")
            infer(server, "http", "ranker", ONE, "other")
            sent += 1
    spans = [event for event in recording.result().json()["traceEvents"] if event["ph"] == "X"]
    assert [span["name"] for span in spans] == ["ranker", "decode and admit", "queue", "compute", "hand back"] * 3
    numbers = [int(span["args"]["id"].removeprefix("chosen")) for span in spans[::5]]
    assert numbers == [numbers[0], numbers[0] + 2, numbers[0] + 4]
    whole, *stages = spans[:5]
    assert (whole["args"]["batch_rows"], whole["args"]["version"]) == (2, 1)
    assert min(stage["dur"] for stage in stages) >= 0
    assert sum(stage["dur"] for stage in stages) == whole["dur"] > 0


@pytest.mark.parametrize("query", ["count=0", "timeout_s=nan", "cuont=3"])
def test_a_wrong_timeline_query_is_told_what_it_takes(server, query):
    reply = request(server.admin, "POST", f"/timeline?{query}")
    assert (reply.status, "takes count, every" in reply.json()["error"]) == (400, True)


def test_a_route_asked_of_the_wrong_port_points_to_the_right_one(server):
    metrics, model = get(server.http, "/metrics"), get(server.admin, "/v2/models/ranker")
    assert (metrics.status, model.status) == (404, 404)
    assert "on the admin port" in metrics.json()["error"]
    assert "on the HTTP port" in model.json()["error"]
