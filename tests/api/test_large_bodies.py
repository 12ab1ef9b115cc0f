"""Small compressed requests that hold millions of values, on a server whose memory is capped."""

import gzip
import json
import resource

import grpc
import numpy as np
import psutil
import pytest
from onnx import TensorProto

from freshrank.api.http.deeprec.codec import PredictRequest, PredictResponse
from freshrank_client import _messages as messages
from freshrank_client._codec import INFER_METHOD
from tests.api import calls, models
from tests.api.calls import request, tensor

ROWS = 8_000_000
SPARE_BYTES = 400 * 2**20
INFER, PREDICT = "/v2/models/ranker/infer", "/api/predict/ranker"


@pytest.fixture(scope="module", params=[0, 1], ids=["direct", "gateways"])
def capped(request, start, tmp_path_factory):
    """Parsed whole, each refused body would take more memory than the front end is left."""
    words = models.echo(word=(TensorProto.STRING,))
    folder = models.write_repository(tmp_path_factory.mktemp("models"), ranker=models.ranker(), words=words)
    with start(folder, f"--gateways={request.param}", "--drain-delay-s=0") as server:
        front_end = (calls.gateways_of(server) or [psutil.Process(server.pid)])[0]
        front_end.rlimit(resource.RLIMIT_DATA, (front_end.memory_info().data + SPARE_BYTES,) * 2)
        yield server
        assert "Traceback" not in server.log()


def send(address, path, body):
    return request(address, "POST", path, gzip.compress(body, 1), {"Content-Encoding": "gzip"})


def many(item, count=ROWS):
    return b"[" + (item + b",") * (count - 1) + item + b"]"


def with_value(value, **fields):
    """A request for the ranker with the JSON text `value` wherever a field is "?"."""
    described = tensor("item_id", "INT64", [1], [0]) | fields.pop("input", {})
    return json.dumps({"inputs": [described], **fields}).encode().replace(b'"?"', value)


def delimited(number, body):
    size, head = len(body), bytearray([number << 3 | 2])
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + body


def predict_request(name, dtype, rows, values):
    array = PredictRequest(inputs={name: {"dtype": dtype, "array_shape": {"dim": [rows]}}}).inputs[name]
    return delimited(2, delimited(1, name.encode()) + delimited(2, array.SerializeToString() + values))


REFUSED = {
    "rows": (INFER, lambda: with_value(many(b"0.0"), input={"shape": [ROWS], "data": "?"}), 413, "max_request_rows"),
    "columns": (INFER, lambda: with_value(many(b"0.0"), input={"shape": [1, ROWS], "data": "?"}), 400, "shape"),
    "undeclared": (INFER, lambda: with_value(many(b"[0]"), input={"data": "?"}), 400, f"1 values, not {ROWS}"),
    "shape": (INFER, lambda: with_value(many(b"0"), input={"shape": "?"}), 413, '"inputs" and "outputs"'),
    "input parameters": (INFER, lambda: with_value(many(b"[]"), input={"parameters": {"x": "?"}}), 413, '"inputs"'),
    "parameters": (INFER, lambda: with_value(many(b"[]"), parameters={"x": "?"}), 413, '"parameters"'),
    "outputs": (INFER, lambda: with_value(many(b"{}"), outputs="?"), 413, "objects"),
    "DeepRec rows": (
        PREDICT,
        lambda: predict_request("item_id", 9, 5 * ROWS, delimited(7, bytes(5 * ROWS))),
        413,
        "max_request_rows",
    ),
    "DeepRec undeclared": (
        PREDICT,
        lambda: predict_request("item_id", 9, 1, delimited(7, bytes(5 * ROWS))),
        400,
        "more values than shape [1]",
    ),
    "DeepRec strings": (
        "/api/predict/words",
        lambda: predict_request("word", 7, 1, delimited(6, b"") * 3 * ROWS),
        400,
        "more values than shape [1]",
    ),
    "DeepRec inputs": (PREDICT, lambda: delimited(2, b"") * ROWS, 400, "too many fields"),
    "index": ("/v2/repository/index", lambda: b'{"x": %b}' % many(b"0"), 413, "this route's limit"),
    "admin": ("/benchmarks", lambda: b'{"x": %b}' % many(b"0"), 413, "this route's limit"),
}


@pytest.mark.timeout(60, func_only=True)
@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.full
def test_a_body_is_refused_without_being_parsed(capped, case):
    path, body, status, text = REFUSED[case]
    reply = send(capped.admin if case == "admin" else capped.http, path, body())
    assert (reply.status, text in reply.json()["error"]) == (status, True), reply.body


def test_a_large_request_within_the_limits_is_answered_on_both_routes(capped):
    ids = np.arange(300_000) % 100
    reply = send(capped.http, INFER, with_value(b"", input={"shape": [len(ids)], "data": ids.tolist()}))
    np.testing.assert_allclose(reply.outputs()["score"], models.scores(ids).ravel(), 1e-5)
    message = PredictRequest(inputs={"item_id": {"dtype": 9, "array_shape": {"dim": [len(ids)]}, "int64_val": ids}})
    reply = send(capped.http, PREDICT, message.SerializeToString())
    scores = PredictResponse.FromString(reply.body).outputs["score"].float_val
    np.testing.assert_allclose(scores, models.scores(ids).ravel(), 1e-5)


def typed_request(model, name, datatype, shape, contents):
    described = messages.ModelInferRequest(inputs=[{"name": name, "datatype": datatype, "shape": shape}]).inputs[0]
    return delimited(1, model.encode()) + delimited(5, described.SerializeToString() + delimited(5, contents))


def typed_ids(shape):
    return typed_request("ranker", "item_id", "INT64", shape, delimited(3, bytes(5 * ROWS)))


def typed_words(contents):
    return typed_request("words", "word", "BYTES", [1], contents)


REFUSED_OVER_GRPC = {
    "rows": (lambda: typed_ids([5 * ROWS]), "max_request_rows"),
    "undeclared": (lambda: typed_ids([1]), "more values than shape [1]"),
    "beside raw data": (lambda: typed_ids([1]) + delimited(7, bytes(8)), "more values than shape [1]"),
    "strings": (lambda: typed_words(delimited(8, b"") * 3 * ROWS), "more values than shape [1]"),
    "numbers for strings": (lambda: typed_words(delimited(3, bytes(5 * ROWS))), "more values than shape [1]"),
    "shape": (lambda: delimited(5, delimited(3, bytes(5 * ROWS))), "without their values"),
    "inputs": (lambda: delimited(5, b"") * 3 * ROWS, "fields besides its values"),
    "raw data": (lambda: delimited(7, b"") * 3 * ROWS, "fields besides its values"),
}


def call(server, message):
    with calls.channel(server) as opened:
        future = opened.unary_unary(INFER_METHOD).future(message, calls.TIMEOUT_S, compression=grpc.Compression.Gzip)
        return future.exception() or calls.read_answer(future.result())


@pytest.mark.parametrize("case", REFUSED_OVER_GRPC)
@pytest.mark.full
def test_a_message_is_refused_without_being_parsed(capped, case):
    message, text = REFUSED_OVER_GRPC[case]
    assert text in call(capped, message()).details()


@pytest.mark.parametrize(("count", "length"), [(100_000, 5), (3, 200_000)])
def test_many_or_long_typed_strings_are_answered(capped, count, length):
    words = [b"%0*d" % (length, number) for number in range(count)]
    message = typed_request("words", "word", "BYTES", [count], b"".join(delimited(8, word) for word in words))
    assert call(capped, message).outputs["word_out"].tolist() == words
