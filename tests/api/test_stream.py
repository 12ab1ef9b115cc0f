"""ModelStreamInfer."""

import queue
import signal

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton

from freshrank.api.grpc.stream import MAX_UNANSWERED_REQUESTS
from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD
from tests.api import models
from tests.api.calls import STREAM_METHOD, TIMEOUT_S, channel, grpc_refusal, infer_message, read_answer, read_streamed


def test_every_request_gets_one_reply_with_its_id_and_errors_end_nothing(server):
    count = MAX_UNANSWERED_REQUESTS + 200
    requests = [infer_message("ranker", {"item_id": [number % 101]}, str(number)) for number in range(count)]
    requests[5:5] = [b"\xff\xff", infer_message("absent", {}, "lost"), infer_message("ranker", {}, "k", top_k=0)]
    with channel(server) as opened:
        replies = list(map(read_streamed, opened.stream_stream(STREAM_METHOD)(iter(requests), timeout=TIMEOUT_S)))
    by_id = {reply.id: reply for reply in replies}
    assert len(by_id) == len(replies) == len(requests)
    assert [by_id[name].code for name in ("", "lost", "k")] == ["INVALID_ARGUMENT", "NOT_FOUND", "INVALID_ARGUMENT"]
    for number in range(count):
        if number % 101 == len(models.TABLE):
            assert by_id[str(number)].code == "INVALID_ARGUMENT"
        else:
            np.testing.assert_allclose(by_id[str(number)].outputs["score"], models.scores([number % 101]), rtol=1e-6)


def test_tritonclient_streams(server):
    results = queue.Queue()
    with triton.InferenceServerClient(server.grpc, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
        client.start_stream(lambda result, error: results.put((result, error)))
        for item in (5000, 3):
            given = triton.InferInput("item_id", [1], "INT64").set_data_from_numpy(np.array([item]))
            client.async_stream_infer("ranker", [given], request_id=str(item), priority=1, timeout=60_000_000)
            result, error = results.get(timeout=TIMEOUT_S)
            assert (item == 5000) == ("5000" in str(error))
        assert result.get_response().id == "3"
        np.testing.assert_allclose(result.as_numpy("score"), models.scores([3]), rtol=1e-6)


@pytest.mark.parametrize("gateways", [0, 1])
def test_at_shutdown_an_open_stream_is_answered_and_then_ended_as_unavailable(start, one_model, gateways):
    outgoing = queue.Queue()
    with start(one_model, f"--gateways={gateways}", "--drain-delay-s=0") as server, channel(server) as opened:
        replies = opened.stream_stream(STREAM_METHOD)(iter(outgoing.get, None), timeout=TIMEOUT_S)
        outgoing.put(infer_message("ranker", {"item_id": [1]}, "held", min_version=2))
        outgoing.put(infer_message("ranker", {"item_id": [1]}, "quick"))
        seen = [read_streamed(next(replies)).id]
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(grpc.RpcError) as ended:
            for reply in replies:
                seen.append(read_streamed(reply).id)
        outgoing.put(None)
        assert sorted(seen) == ["held", "quick"]
        assert (ended.value.code().name, "were not run" in ended.value.details()) == ("UNAVAILABLE", True)
        assert server.process.wait(TIMEOUT_S) == 0
        assert "Traceback" not in server.log()


def test_many_typed_values_are_judged_by_their_shape_before_they_are_read(server):
    def typed(model, name, datatype, shape, **contents):
        tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
        return messages.ModelInferRequest(model_name=model, inputs=[tensor]).SerializeToString()

    sound = typed("wide", "x", "FP32", [100, models.WIDTH], fp32_contents=[1.5] * 100 * models.WIDTH)
    # To read it would find that it has too few values.
    too_many_rows = typed("ranker", "item_id", "INT64", [8_000_000], int64_contents=[0] * 300_000)
    small = infer_message("ranker", {"item_id": [1]})
    assert grpc_refusal(server, too_many_rows)[0] == "RESOURCE_EXHAUSTED"
    with channel(server) as opened:
        alone = read_answer(opened.unary_unary(INFER_METHOD)(sound, timeout=TIMEOUT_S))
        replies = opened.stream_stream(STREAM_METHOD)(iter([sound, too_many_rows, small]), timeout=TIMEOUT_S)
        first, second, third = map(read_streamed, replies)
    assert (second.code, third.code) == ("RESOURCE_EXHAUSTED", "OK")
    for answer in (alone, first):
        np.testing.assert_array_equal(answer.outputs["x_out"], np.full((100, models.WIDTH), 1.5))
