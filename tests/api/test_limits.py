import asyncio
import contextlib
import gzip
import json
import zlib

import grpc
import numpy as np
import psutil
import pytest

from freshrank_client import TooLargeError
from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD, encode_request
from freshrank_client._targets import channel_options
from tests.api import models
from tests.api.calls import channel, connect, gateways_of, grpc_refusal, post, rank_body, read_reply, tensor

FIVE_MIB = np.random.default_rng(0).random((1280, models.WIDTH), np.float32)
SENDERS = {
    "plain": lambda body: (body, {}),
    "chunked": lambda body: ((body[start : start + 2**16] for start in range(0, len(body), 2**16)), {}),
    "gzip": lambda body: (gzip.compress(body, 1), {"Content-Encoding": "gzip"}),
    "deflate": lambda body: (zlib.compress(body, 1), {"Content-Encoding": "Deflate"}),
}


def peak_memory(server):
    """The sum of each process's highest resident size so far."""
    total = 0
    for process in [psutil.Process(server.pid), *gateways_of(server)]:
        with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
            peaks = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")]
        total += max(peaks, default=process.memory_info().rss)
    return total


def test_five_mebibytes_go_in_and_out_over_grpc(client):
    np.testing.assert_array_equal(client.predict("wide", {"x": FIVE_MIB})["x_out"], FIVE_MIB)


def test_five_mebibytes_go_in_and_out_as_binary_http(server):
    described = tensor("x", "FP32", FIVE_MIB.shape, None) | {"parameters": {"binary_data_size": FIVE_MIB.nbytes}}
    text = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
    reply = post(server, "wide", text + FIVE_MIB.tobytes(), {"Inference-Header-Content-Length": len(text)})
    assert reply.body[int(reply.headers["Inference-Header-Content-Length"]) :] == FIVE_MIB.tobytes()


def test_five_mebibytes_go_in_and_out_as_json_and_the_reply_is_compressed_if_asked(server):
    values = FIVE_MIB[:280].ravel().tolist()
    body = json.dumps({"inputs": [tensor("x", "FP32", [280, models.WIDTH], values)]}).encode()
    assert len(body) > 5 * 2**20
    assert post(server, "wide", body, {"Accept-Encoding": "gzip;q=0, br"}).outputs()["x_out"] == values
    reply = post(server, "wide", body, {"Accept-Encoding": "br, gzip;q=0.5"})
    assert reply.headers["Content-Encoding"] == "gzip"
    assert json.loads(gzip.decompress(reply.body))["outputs"][0]["data"] == values


@pytest.mark.parametrize("sender", SENDERS)
def test_a_body_at_the_limit_is_served_and_one_byte_more_is_refused(server, request_limit, sender):
    body = json.dumps(rank_body(1)).encode().ljust(request_limit)
    assert post(server, "ranker", *SENDERS[sender](body)).status == 200
    reply = post(server, "ranker", *SENDERS[sender](body + b" "))
    assert reply.status == 413
    assert str(request_limit) in reply.json()["error"]


def test_a_message_at_the_limit_is_read_and_one_byte_more_is_refused(server, client, request_limit):
    def of_size(size):
        message = messages.ModelInferRequest(model_name="absent", id="x" * (size - 13)).SerializeToString()
        assert len(message) == size
        return message

    assert grpc_refusal(server, of_size(request_limit))[0] == "NOT_FOUND"
    assert grpc_refusal(server, of_size(request_limit + 1))[0] == "RESOURCE_EXHAUSTED"
    with pytest.raises(TooLargeError, match=str(request_limit)):
        client.predict("wide", {"x": np.concatenate([FIVE_MIB, FIVE_MIB])})


def test_a_declared_length_over_the_limit_is_refused_before_the_body_is_sent(server):
    with connect(server.http) as connection:
        connection.request("POST", "/v2/models/ranker/infer", None, {"Content-Length": 10**12})
        assert read_reply(connection).status == 413


def test_small_requests_that_describe_huge_ones_are_refused_with_flat_memory(server):
    stream = zlib.compressobj(1, wbits=31)
    inflating = b"".join(stream.compress(bytes(2**20)) for _ in range(400)) + stream.flush()
    before = peak_memory(server)
    assert post(server, "ranker", inflating, {"Content-Encoding": "gzip"}).status == 413
    with channel(server) as opened, pytest.raises(grpc.RpcError) as refused:
        opened.unary_unary(INFER_METHOD)(bytes(200 * 2**20), timeout=60, compression=grpc.Compression.Gzip)
    assert refused.value.code().name == "RESOURCE_EXHAUSTED"
    for datatype in ("INT64", "BYTES"):
        reply = post(server, "ranker", {"inputs": [tensor("item_id", datatype, [10**12], [])]})
        assert (reply.status, "item_id" in reply.json()["error"]) == (400, True)
        for raw in ([], [b""]):
            message = messages.ModelInferRequest(model_name="ranker", raw_input_contents=raw)
            message.inputs.add(name="item_id", datatype=datatype, shape=[10**12])
            status, text = grpc_refusal(server, message.SerializeToString())
            assert (status, "item_id" in text) == ("INVALID_ARGUMENT", True)
    assert peak_memory(server) - before < 100 * 2**20


@pytest.mark.parametrize("depth", [40, 10_000])
def test_deep_nesting_is_refused(server, depth):
    body = json.dumps(rank_body(7)).replace("[7]", "[" * depth + "7" + "]" * depth).encode()
    reply = post(server, "ranker", body)
    assert reply.status == 400
    assert "nested" in reply.json()["error"]


@pytest.mark.parametrize(
    ("headers", "text"),
    [
        ({"Content-Encoding": "gzip"}, "not valid gzip"),
        ({"Content-Encoding": "br"}, "not gzip or deflate"),
        ({"Inference-Header-Content-Length": "-1"}, "not a number of bytes"),
        ({"Inference-Header-Content-Length": "9999"}, "over the body's"),
    ],
)
def test_headers_that_do_not_fit_the_body_are_refused(server, headers, text):
    reply = post(server, "ranker", rank_body(1), headers)
    assert reply.status == 400
    assert text in reply.json()["error"]


@pytest.mark.parametrize(
    ("tensors", "raw", "text"),
    [
        ([("INT64", None), ("INT64", None)], [bytes(8), bytes(24)], "takes 16 bytes, not 8"),
        ([("INT64", None)], [bytes(16), b""], "1 inputs but data for 2"),
        ([("BYTES", None)], [bytes(9)], "not the 2 strings"),
        ([("INT64", {"int64_contents": [1, 2]})], [bytes(16)], "send one kind"),
        ([("INT64", {"int_contents": [1, 2]})], [], "go in int64_contents"),
        ([("INT8", {"int_contents": [1, 128]})], [], "128 is outside INT8"),
    ],
)
def test_grpc_data_must_be_exactly_what_its_shape_says(server, tensors, raw, text):
    message = messages.ModelInferRequest(model_name="echo", raw_input_contents=raw)
    for name, (datatype, contents) in zip(("id", "x"), tensors, strict=False):
        message.inputs.add(name=name, datatype=datatype, shape=[2], contents=contents)
    status, details = grpc_refusal(server, message.SerializeToString())
    assert status == "INVALID_ARGUMENT"
    assert text in details


def test_bytes_that_are_no_message_are_invalid(server):
    assert grpc_refusal(server, b"\xff\xff\xff")[0] == "INVALID_ARGUMENT"


def test_a_burst_of_grpc_calls_is_answered_or_refused_but_never_dropped(server):
    message = encode_request("ranker", {"item_id": [1]})

    async def burst():
        async with grpc.aio.insecure_channel(server.grpc, channel_options(server.grpc)) as channel:
            infer = channel.unary_unary(INFER_METHOD)
            await infer(message, timeout=60)
            # Held still while the calls are sent, so that they all arrive together.
            with contextlib.ExitStack() as stack:
                for process in gateways_of(server) or [psutil.Process(server.pid)]:
                    process.suspend()
                    stack.callback(process.resume)
                calls = [infer(message, timeout=120) for _ in range(4000)]
                await asyncio.sleep(0)
            return {(await call.code()).name for call in calls}

    assert asyncio.run(burst()) - {"UNAVAILABLE"} == {"OK"}
