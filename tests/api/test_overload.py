"""What happens behind a busy session: batches, deadlines, priorities, callers who leave, and a hang."""

import asyncio
import collections
import contextlib
import json
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from freshrank.api.tensorflow.messages import PredictRequest
from freshrank_client._codec import INFER_METHOD
from freshrank_client._targets import channel_options
from tests.api import calls, models
from tests.api.calls import STREAM_METHOD, Scrape, check_health, get, infer, infer_message, tensor, wait_until

ONE = {"x": np.ones((1, 1), np.float32)}
TENSORFLOW_PREDICT = "/tensorflow.serving.PredictionService/Predict"


@pytest.fixture(scope="module", params=[0, 1], ids=["direct", "gateways"])
def slow(request, start, tmp_path_factory):
    folder = models.write_repository(tmp_path_factory.mktemp("models"), slow=models.slow())
    overrides = ["sessions=1", "max_batch_s=1", "max_queue_s=30"]
    with start(folder, f"--gateways={request.param}", overrides=overrides) as server:
        yield server
        assert "Traceback" not in server.log()


def session(server):
    return server.status()[0].sessions[0]


def tensorflow_message(rows):
    x = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": rows}]}, "float_val": [1]}
    return PredictRequest(model_spec={"name": "slow"}, inputs={"x": x}).SerializeToString()


def rows_for(server, seconds):
    """How many rows keep the session busy for that long, going by the quickest of a few requests."""
    costs = []
    for _ in range(5):
        before = session(server).busy_s
        infer(server, "grpc", "slow", {"x": np.ones((128, 1), np.float32)})
        costs.append((session(server).busy_s - before) / 128)
    return int(seconds / min(costs))


@contextlib.contextmanager
def occupied(server):
    """The one session is on a long batch, which has already turned liveness false."""
    message = infer_message("slow", {"x": np.ones((rows_for(server, 3), 1), np.float32)})
    with calls.channel(server) as opened:
        call = opened.unary_unary(INFER_METHOD).future(message)
        wait_until(lambda: get(server.http, "/v2/health/live").status == 503)
        yield opened
        call.result()


@pytest.mark.full
def test_a_hung_session_shows_in_every_probe_and_work_that_nobody_waits_for_is_never_run(slow):
    def abandoned():
        return Scrape(slow).total("freshrank_request_errors_total", cause="abandoned")

    left, outgoing, message = abandoned(), queue.Queue(), infer_message("slow", ONE)
    too_long = tensorflow_message(min(rows_for(slow, 60), 2**20))
    with occupied(slow) as opened:
        run = session(slow).requests
        late = opened.unary_unary(TENSORFLOW_PREDICT).future(too_long, timeout=5)
        assert "cannot meet its deadline" in late.details()
        with calls.connect(slow.http) as connection, calls.connect(slow.http) as second:
            second.request("POST", "/v1/models/slow:predict", '{"instances": [1]}')
            body = json.dumps({"inputs": [tensor("x", "FP32", [1, 1], [1])]})
            connection.request("POST", "/v2/models/slow/infer", body)
            outgoing.put(message)
            waiting = [opened.unary_unary(INFER_METHOD).future(message)]
            waiting.append(opened.stream_stream(STREAM_METHOD)(iter(outgoing.get, None)))
            waiting.append(opened.unary_unary(TENSORFLOW_PREDICT).future(tensorflow_message(1)))
            wait_until(lambda: slow.status()[0].queued_requests == 5)
            assert all(call.cancel() for call in waiting)
            outgoing.put(None)
        assert "max_batch_s" in get(slow.admin, "/v2/health/live").json()["error"]
        assert (check_health(opened, "liveness"), check_health(opened, "")) == ("NOT_SERVING", "NOT_SERVING")
    wait_until(lambda: abandoned() == left + 5)
    assert session(slow).requests == run + 1
    assert get(slow.http, "/v2/health/live").status == 200


def test_a_request_that_fails_inside_the_graph_harms_no_others_of_its_batch(slow):
    def ask(number):
        x = np.full((1, 1), 10**6 if number == 3 else number, np.float32)
        return infer(slow, calls.TRANSPORTS[number % 3], "slow", {"x": x})

    with ThreadPoolExecutor(8) as pool, occupied(slow):
        batches, outcomes = session(slow).batches, pool.map(ask, range(8))
        wait_until(lambda: slow.status()[0].queued_requests == 8)
    answers = [outcome.outputs["y"].item() if outcome.outputs else outcome.code for outcome in outcomes]
    assert answers == [0, 1, 2, "INVALID_ARGUMENT", 4, 5, 6, 7]
    assert session(slow).batches == batches + 2


def test_a_higher_priority_goes_first(slow):
    full_batch = {"x": np.ones((1024, 1), np.float32)}
    requests = [infer_message("slow", full_batch, str(priority), priority=priority) for priority in (200, 0, 1)]
    with occupied(slow) as opened:
        replies = opened.stream_stream(STREAM_METHOD)(iter(requests))
        assert [calls.read_streamed(reply).id for reply in replies] == ["1", "0", "200"]


def test_an_http_refusal_for_overload_says_when_to_try_again(slow):
    body = {"inputs": [tensor("x", "FP32", [1, 1], [1])], "parameters": {"timeout": 1}}
    reply = calls.post(slow, "slow", body)
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")


def test_a_deadline_that_cannot_be_met_is_refused_unrun(slow, transport):
    run = session(slow).requests
    outcome = infer(slow, transport, "slow", ONE, timeout=1)
    assert (outcome.code, "deadline" in outcome.error) == ("UNAVAILABLE", True)
    assert session(slow).requests == run
    assert infer(slow, transport, "slow", ONE, timeout=60 * 10**6).code == "OK"


@pytest.mark.parametrize("seconds", [1, pytest.param(5, marks=pytest.mark.full)])
@pytest.mark.parametrize("over", ["http", "grpc"])
def test_ten_times_capacity_keeps_the_queue_short_and_leaves_no_backlog(slow, over, seconds):
    inputs = {"x": np.ones((rows := rows_for(slow, 0.025), 1), np.float32)}
    message = infer_message("slow", inputs, timeout=50_000)
    body = json.dumps({"inputs": [tensor("x", "FP32", [rows, 1], [1] * rows)], "parameters": {"timeout": 50_000}})
    head = f"POST /v2/models/slow/infer HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"

    async def over_http():
        reader, writer = await asyncio.open_connection(*slow.http.split(":"))
        with contextlib.closing(writer):
            writer.write((head + body).encode())
            return ({200: "OK"} | calls.CODES)[int((await reader.read()).split()[1])]

    async def flood():
        async with grpc.aio.insecure_channel(slow.grpc, channel_options(slow.grpc)) as channel:

            async def over_grpc():
                return (await channel.unary_unary(INFER_METHOD)(message).code()).name

            sent, queued, began = [], [], time.monotonic()
            for number in range(400 * seconds):
                await asyncio.sleep(began + number / 400 - time.monotonic())
                sent.append(asyncio.create_task(over_http() if over == "http" else over_grpc()))
                if number % 40 == 0:
                    queued.append(slow.status()[0].queued_requests)
            return collections.Counter(await asyncio.gather(*sent)), queued

    run = session(slow).requests
    codes, queued = asyncio.run(flood())
    assert codes.keys() <= {"OK", "UNAVAILABLE", "DEADLINE_EXCEEDED"}
    assert codes["UNAVAILABLE"] > codes.total() / 2
    assert max(queued) < 40
    assert (session(slow).requests - run, slow.status()[0].queued_requests) == (codes["OK"], 0)
    assert infer(slow, over, "slow", ONE).code == "OK"
