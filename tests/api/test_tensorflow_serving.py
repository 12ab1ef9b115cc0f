"""TensorFlow Serving's REST and gRPC APIs, called with our own stubs. test_tensorflow_peers.py uses its own."""

import base64
import gzip
import json
import math
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import onnx
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from onnx import TensorProto

from freshrank import FeaturePublisher
from freshrank.api.tensorflow import messages
from tests.api import calls, models
from tests.support import routes
from tests.support.models import Net, save

TOKEN = "a-token-for-predicting"
BEARER = {"authorization": f"Bearer {TOKEN}"}
PREDICT, METADATA, STATUS = (
    "PredictionService/Predict",
    "PredictionService/GetModelMetadata",
    "ModelService/GetModelStatus",
)
LABELS = "version_labels: {stable: 1, canary: latest, gone: 9}\nsignature_names: predict\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Version 1 of `counter` adds 1 to `x`, and version 2 adds 2."""
    folder = routes.write_repository(tmp_path_factory.mktemp("models"))
    for version in (1, 2):
        net = Net()
        added = net.Add(net.input("x", np.float32, "batch"), net.constant(version, np.float32))
        save(net.model(y=added), folder / f"counter/{version}/model.onnx")
    (folder / "counter/config.yaml").write_text(LABELS)
    models.write_repository(folder, stored=models.echo(id=(TensorProto.INT64,), price=(TensorProto.FLOAT,)))
    FeaturePublisher(folder / "stored", key="id").update([5], {"price": [2.5]})
    text = models.echo(text=(TensorProto.STRING,))
    text.graph.node[0].output[0] = text.graph.output[0].name = "text_bytes"
    total = models.echo(x=(TensorProto.FLOAT,))
    total.graph.node[0].CopyFrom(onnx.helper.make_node("ReduceSum", ["x"], ["x_out"], keepdims=0))
    total.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("x_out", TensorProto.FLOAT, []))
    models.write_repository(folder, text=text, total=total, late=models.slow(1), broken=models.ranker())
    (folder / "late/config.yaml").write_text("latency_target_ms: 0.0001\nsessions: 1")
    (folder / "broken/1/model.onnx").write_text("no model")
    return folder


@pytest.fixture(scope="module")
def guarded(start, folder, tmp_path_factory):
    """It has a token and a gateway."""
    (token := tmp_path_factory.mktemp("access") / "token").write_text(TOKEN)
    limits = "--max-string-bytes=2000", f"--max-request-bytes={2**24}", f"--max-bytes-in-flight={2**24}"
    with start(folder, "--gateways=1", "--drain-delay-s=0", f"--token-file={token}", *limits) as running:
        yield running
        assert "Traceback" not in running.log()


def rest(server, path, body=None, headers=BEARER):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    return calls.request(server.http, "GET" if body is None else "POST", f"/v1/models{path}", body, headers)


def answer(server, path, body=None):
    reply = rest(server, path, body)
    assert reply.status == 200, reply.body
    return reply.json()


def refusal(server, path, body=None, headers=BEARER):
    reply = rest(server, path, body, headers)
    assert list(reply.json()) == ["error"]
    return reply.status, reply.json()["error"]


def rpc(server, method, request, metadata=BEARER, timeout=calls.TIMEOUT_S):
    """The reply, or the status's name and text."""
    reply = getattr(messages, f"{method.partition('/')[2]}Response")
    with calls.channel(server) as opened:
        call = opened.unary_unary(f"/tensorflow.serving.{method}", response_deserializer=reply.FromString)
        try:
            message = request if isinstance(request, bytes) else request.SerializeToString()
            return call(message, timeout=timeout, metadata=list(metadata.items()))
        except grpc.RpcError as error:
            return error.code().name, error.details()


def tensor(dtype, *shape, **values):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **values}


def request(model, inputs, outputs=(), **spec):
    return messages.PredictRequest(model_spec={"name": model, **spec}, inputs=inputs, output_filter=outputs)


def predict(server, model, inputs, outputs=(), **spec):
    return rpc(server, PREDICT, request(model, inputs, outputs, **spec))


X = {"x": tensor("DT_FLOAT", 1, float_val=[10])}


def test_the_committed_descriptors_are_those_of_the_proto_file(tmp_path):
    generate = Path(__file__).parents[2] / "proto/generate.py"
    subprocess.run([sys.executable, generate, tmp_path / "fresh", "tensorflow"], check=True)
    fresh = FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes())
    assert fresh == FileDescriptorSet.FromString(messages._DESCRIPTORS), "run python proto/generate.py"


def test_one_input_and_one_output_go_without_their_names(server):
    wanted = pytest.approx(models.scores([3, 4]))
    for instances in ([3, 4], [{"item_id": 3}, {"item_id": 4}]):
        reply = answer(server, "/ranker:predict", {"instances": instances, "signature_name": "serving_default"})
        assert (list(reply), np.array(reply["predictions"])) == (["predictions"], wanted)
    for inputs in ([3, 4], {"item_id": [3, 4]}, {"item_id": [3, 4], "unused": {"any": "thing"}}):
        reply = answer(server, "/ranker:predict", {"inputs": inputs})
        assert (list(reply), np.array(reply["outputs"])) == (["outputs"], wanted)
    assert np.array(answer(server, "/ranker:predict", {"inputs": 3})["outputs"]) == pytest.approx(models.scores([3]))


def test_every_datatype_comes_back_exactly_by_rows_and_by_columns(server):
    columns = {name: array.tolist() for name, array in models.every_type_inputs().items()}
    columns["BYTES"] = [[value.decode() for value in row] for row in columns["BYTES"]]
    rows = [{name: values[row] for name, values in columns.items()} for row in (0, 1)]
    wanted = [{f"{name}_out": values for name, values in one.items()} for one in (columns, *rows)]
    assert answer(server, "/types:predict", {"inputs": columns}) == {"outputs": wanted[0]}
    assert answer(server, "/types:predict", {"instances": rows}) == {"predictions": wanted[1:]}


def test_a_column_of_one_row_stands_for_every_row(server):
    outputs = answer(server, "/history:predict", {"inputs": {"history": [[1, 2]], "item_id": [3, 4, 5]}})["outputs"]
    assert np.array(outputs["score"]) == pytest.approx(models.scores([3, 4, 5]) + models.scores([1, 2]).sum())


def test_nan_and_the_infinities_are_bare_words_both_ways(server, guarded):
    body = {"inputs": {"a": [math.nan, math.inf, -math.inf, 1], "b": [1, 1, 1, 2]}}
    assert rest(server, "/divide:predict", body).body == b'{"outputs": [NaN, Infinity, -Infinity, 0.5]}'
    words = ["NaN", 'a " NaN', "-Infinity"]
    given = answer(guarded, "/text:predict", {"instances": words})["predictions"]
    assert [base64.b64decode(one["b64"]).decode() for one in given] == words
    for first in ("a", {"b64": "YQ=="}):
        status, text = refusal(guarded, "/text:predict", {"instances": [first, math.nan]})
        assert status == 400 and "are not strings" in text


def test_binary_strings_are_base64_and_so_is_an_output_named_bytes(guarded):
    values = [{"b64": "Z3LDtsOfZQ=="}, "plain", {"b64": "YW\nI"}]
    wanted = [{"b64": "Z3LDtsOfZQ=="}, {"b64": "cGxhaW4="}, {"b64": "YWI="}]
    for instances in (values, [{"text": value} for value in values]):
        assert answer(guarded, "/text:predict", {"instances": instances}) == {"predictions": wanted}
    assert answer(guarded, "/text:predict", {"inputs": values[0]}) == {"outputs": wanted[:1]}
    for value, text in ({"b64": "a*b="}, "is not base64"), ({"b64": 1}, "must be a string or"), (5, "must be a string"):
        assert text in refusal(guarded, "/text:predict", {"inputs": [values[0], value]})[1]


def test_a_stored_feature_may_be_left_out_but_not_misspelt(guarded):
    assert answer(guarded, "/stored:predict", {"instances": [5]}) == {"predictions": [{"id_out": 5, "price_out": 2.5}]}
    assert predict(guarded, "stored", {"id": tensor("DT_INT64", 1, int64_val=[5])}).outputs["price_out"].float_val == [
        2.5
    ]
    assert 'no input "prise"' in refusal(guarded, "/stored:predict", {"inputs": {"id": [5], "prise": [1.5]}})[1]


def test_an_output_without_rows_needs_the_column_form(guarded):
    assert answer(guarded, "/total:predict", {"inputs": [1, 2]}) == {"outputs": 3}
    assert 'send "inputs"' in refusal(guarded, "/total:predict", {"instances": [1, 2]})[1]


def test_a_large_compressed_body_as_windows_saves_it(server):
    ids = [7, 99] * 5_000
    body = gzip.compress(json.dumps({"instances": [{"item_id": one} for one in ids]}, indent=1).encode("utf-16"), 1)
    reply = rest(server, "/ranker:predict", body, {"content-encoding": "gzip", "accept-encoding": "gzip"})
    np.testing.assert_allclose(json.loads(gzip.decompress(reply.body))["predictions"], models.scores(ids), rtol=1e-6)


REFUSED = [
    ("/absent:predict", {"instances": [1]}, 404, 'no model "absent"'),
    ("/ranker/versions/7:predict", {"instances": [1]}, 404, "no version 7"),
    ("/ranker/labels/stable:predict", {"instances": [1]}, 400, 'no version label "stable"'),
    ("/ranker:predict", {"instances": [1], "signature_name": "other"}, 400, 'no signature "other"'),
    ("/ranker:predict", {"instances": [1], "signature_name": 5}, 400, "signature_name"),
    ("/ranker:classify", {"examples": []}, 400, "is not served"),
    ("/ranker:predict", None, 400, "is not served"),
    ("/ranker:predict", b"", 400, "not a predict request"),
    ("/ranker:predict", {}, 400, 'either "instances" or "inputs"'),
    ("/ranker:predict", {"instances": [1], "inputs": [1]}, 400, "not both"),
    ("/ranker:predict", {"instances": []}, 400, "at least one row"),
    ("/ranker:predict", {"instances": {"item_id": [1]}}, 400, "must be a list"),
    ("/ranker:predict", {"instances": [{"item_id": 1}, 2]}, 400, "must be an object"),
    ("/ranker:predict", {"instances": [2, {"item_id": 1}]}, 400, "not a whole number"),
    ("/ranker:predict", {"instances": [1.5]}, 400, "not a whole number"),
    ("/ranker:predict", {"instances": [None]}, 400, "not a whole number"),
    ("/ranker:predict", {"instances": [2**63]}, 400, "outside INT64"),
    ("/ranker:predict", {"instances": [{"item_id": 1, "more": "a"}]}, 400, 'no input "more"'),
    ("/ranker:predict", {"inputs": {"item": [1]}}, 400, '"item_id"'),
    ("/divide:predict", {"instances": [1, 2]}, 400, "must name them"),
    ("/divide:predict", {"instances": [{"a": 1, "b": 1}, {"a": 1}]}, 400, 'instances 0 and 1 has "b"'),
    ("/history:predict", {"inputs": {"history": [[1], [1, 2]], "item_id": [1, 2]}}, 400, "differ in length"),
    ("/ranker:predict", b'{"instances":' + b"[" * 10**6, 400, "--max-json-depth"),
    ("/ranker:predict", b'{"instances":[' + b"{}," * 2**16 + b"{}]}", 413, "objects"),
    ("/ranker:predict", b'{"inputs":{' + b'"":0,' * 2**20 + b'"":0}}', 413, "keys"),
    ("/ranker:predict", b'{"inputs":[' + b"NaN," * 2**20 + b"NaN]}", 413, "NaN or infinite"),
    ("/ranker:predict", b'{"instances":[' + b"0," * 2**20 + b"0]}", 413, "max_request_rows"),
]


@pytest.mark.parametrize(("path", "body", "status", "text"), REFUSED, ids=[case[3] for case in REFUSED])
def test_a_wrong_rest_request_is_told_why(server, path, body, status, text):
    given_status, given_text = refusal(server, path, body)
    assert (given_status, text in given_text) == (status, True), given_text


def test_tensor_content_and_typed_fields_both_come_back_exactly_as_typed_fields(server):
    typed, content = {}, {}
    for name, array in models.every_type_inputs().items():
        kind, flat = messages.BY_DATATYPE[name], array.ravel()
        typed[name] = tensor(kind.name, 2, 2, **{kind.field: (flat.view("u2") if name == "FP16" else flat).tolist()})
        packed = bytes(map(len, flat)) + b"".join(flat) if name == "BYTES" else flat.tobytes()
        content[name] = tensor(kind.name, 2, 2, tensor_content=packed)
    wanted = messages.PredictResponse(
        model_spec={"name": "types", "version": {"value": 1}, "signature_name": "serving_default"},
        outputs={f"{name}_out": one for name, one in typed.items()},
    )
    assert predict(server, "types", typed) == predict(server, "types", content) == wanted
    assert list(predict(server, "types", typed, ["BOOL_out"]).outputs) == ["BOOL_out"]


@pytest.mark.parametrize(("given", "meant"), [([3, 4], [3, 4, 4, 4]), ([], [0, 0]), ([5], [5] * 40_000)], ids=len)
def test_the_last_value_stands_for_those_that_are_missing(server, given, meant):
    reply = predict(server, "ranker", {"item_id": tensor("DT_INT64", len(meant), int64_val=given)})
    np.testing.assert_allclose(reply.outputs["score"].float_val, models.scores(meant).ravel(), rtol=1e-6)


def test_large_messages_are_answered(server, guarded):
    x = np.random.default_rng(0).random(100 * models.WIDTH, np.float32)
    for values in {"float_val": x.tolist()}, {"tensor_content": x.tobytes()}:
        reply = predict(server, "wide", {"x": tensor("DT_FLOAT", 100, models.WIDTH, **values)})
        np.testing.assert_array_equal(reply.outputs["x_out"].float_val, x)
    strings = [b"%d" % number * 500 for number in range(300)]
    lengths = b"".join(bytes([len(one) & 0x7F | 0x80, len(one) >> 7]) for one in strings)
    for values in {"string_val": strings}, {"tensor_content": lengths + b"".join(strings)}:
        reply = predict(guarded, "text", {"text": tensor("DT_STRING", 300, **values)})
        assert reply.outputs["text_bytes"].string_val == strings


WRONG = [
    (tensor("DT_INT64", 2**36, int64_val=[1]), "RESOURCE_EXHAUSTED", "--max-request-bytes"),
    (tensor("DT_STRING", 2**16, string_val=[b"x" * 1000]), "RESOURCE_EXHAUSTED", "--max-request-bytes"),
    (tensor("DT_INT8", 2**21, int_val=[1]), "RESOURCE_EXHAUSTED", "max_request_rows"),
    (tensor("DT_INT64", 2**62, 2**62), "INVALID_ARGUMENT", "elements"),
    (tensor("DT_INT64", *[1] * 33), "INVALID_ARGUMENT", "33 axes"),
    (tensor("DT_INT64", -1, int64_val=[1]), "INVALID_ARGUMENT", "negative"),
    (tensor("DT_INT64", 1, int64_val=[1, 2]), "INVALID_ARGUMENT", "takes 1 values, not 2"),
    (tensor("DT_INT64", 1, int64_val=[1] * 2**19), "INVALID_ARGUMENT", "more values than shape"),
    (tensor("DT_INT64", 1, int_val=[1]), "INVALID_ARGUMENT", "go in int64_val, not int_val"),
    (tensor("DT_INT64", 2, tensor_content=bytes(8)), "INVALID_ARGUMENT", "takes 16 bytes, not 8"),
    (tensor("DT_STRING", 2, tensor_content=b"\1\5ab"), "INVALID_ARGUMENT", "is not 2 strings"),
    (tensor("DT_INT8", 1, int_val=[300]), "INVALID_ARGUMENT", "outside INT8"),
    (tensor(14, 1), "INVALID_ARGUMENT", "dtype 14"),
    ({"dtype": "DT_INT64", "tensor_shape": {"unknown_rank": True}}, "INVALID_ARGUMENT", "unknown_rank"),
]


@pytest.mark.parametrize(("given", "code", "text"), WRONG, ids=[case[2] for case in WRONG])
def test_a_wrong_tensor_is_told_why(server, given, code, text):
    given_code, given_text = predict(server, "ranker", {"item_id": given})
    assert (given_code, text in given_text) == (code, True), given_text


def test_other_wrong_calls(guarded):
    for outcome, code, text in (
        (predict(guarded, "", X), "INVALID_ARGUMENT", "model_spec.name"),
        (predict(guarded, "absent", X), "NOT_FOUND", "no model"),
        (predict(guarded, "broken", X), "UNAVAILABLE", "not ready"),
        (predict(guarded, "counter", X, ["y", "y"]), "INVALID_ARGUMENT", "twice"),
        (predict(guarded, "counter", X, ["z"]), "INVALID_ARGUMENT", '"z"'),
        (predict(guarded, "counter", X, ["y"] * 2**17), "INVALID_ARGUMENT", "too many fields"),
        (predict(guarded, "text", {"text": tensor(7, 1, string_val=[b""] * 2**18)}), "INVALID_ARGUMENT", "more values"),
        (rpc(guarded, PREDICT, b"\xff"), "INVALID_ARGUMENT", "not a valid protobuf"),
        (rpc(guarded, PREDICT, b"\xff" * 2**19), "INVALID_ARGUMENT", "not a valid protobuf"),
        (rpc(guarded, METADATA, request("counter", {})), "INVALID_ARGUMENT", "signature_def"),
    ):
        assert (outcome[0], text in outcome[1]) == (code, True), outcome


@pytest.mark.parametrize(
    ("path", "spec", "version"),
    [
        ("", {}, 2),
        ("/versions/1", {"version": {"value": 1}}, 1),
        ("/labels/stable", {"version_label": "stable"}, 1),
        ("/labels/canary", {"version_label": "canary"}, 2),
    ],
)
def test_a_version_is_chosen_by_number_or_by_label(guarded, path, spec, version):
    reply = rest(guarded, f"/counter{path}:predict", {"instances": [10]})
    assert (reply.json(), reply.headers["model-version"]) == ({"predictions": [10 + version]}, str(version))
    reply = predict(guarded, "counter", X, **spec)
    assert (reply.outputs["y"].float_val, reply.model_spec.version.value) == ([10 + version], version)

    listed, model_spec = [version] if spec else [2, 1], {"name": "counter", **spec}
    healthy = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    statuses = [{"version": str(number), **healthy} for number in listed]
    assert answer(guarded, f"/counter{path}") == {"model_version_status": statuses, "name": "counter", "ready": True}
    reply = rpc(guarded, STATUS, messages.GetModelStatusRequest(model_spec=model_spec))
    assert [(one.version, one.state) for one in reply.model_version_status] == [(number, 30) for number in listed]

    assert answer(guarded, f"/counter{path}/metadata")["model_spec"]["version"] == str(version)
    asked = messages.GetModelMetadataRequest(model_spec=model_spec, metadata_field=["signature_def"])
    assert rpc(guarded, METADATA, asked).model_spec.version.value == version


def test_a_version_that_is_not_held_never_falls_back_to_another(guarded):
    assert refusal(guarded, "/counter/labels/gone:predict", {"instances": [1]})[0] == 404
    assert [refusal(guarded, path)[0] for path in ("/counter/versions/3", "/absent", "/broken")] == [404, 404, 503]
    for spec in {"version_label": "gone"}, {"version": {"value": 0}}, {"version": {"value": -1}}:
        assert predict(guarded, "counter", X, **spec)[0] == "NOT_FOUND"
    assert predict(guarded, "counter", X, version_label="")[0] == "INVALID_ARGUMENT"


def test_a_label_moves_when_the_settings_are_edited(guarded, folder):
    (folder / "counter/config.yaml").write_text(LABELS.replace("{", "{moved: 1, "))
    calls.wait_until(lambda: rest(guarded, "/counter/labels/moved").status == 200)
    assert answer(guarded, "/counter/labels/moved:predict", {"inputs": [10]}) == {"outputs": [11]}


def test_the_signature_is_described_and_has_the_names_in_the_settings(guarded):
    def port(name):
        shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
        return {name: {"name": name, "dtype": "DT_FLOAT", "tensor_shape": shape}}

    signature = {"inputs": port("x"), "outputs": port("y"), "method_name": "tensorflow/serving/predict"}
    assert answer(guarded, "/counter/metadata") == {
        "model_spec": {"name": "counter", "signature_name": "", "version": "2"},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature, "predict": signature}}},
    }
    assert answer(guarded, "/counter:predict", {"signature_name": "predict", "inputs": [1]}) == {"outputs": [3]}
    assert predict(guarded, "counter", X, signature_name="predict").model_spec.signature_name == "predict"
    assert predict(guarded, "counter", X, signature_name="other")[0] == "INVALID_ARGUMENT"


def test_those_settings_leave_the_open_inference_protocol_as_it_is(guarded):
    described = calls.request(guarded.http, "GET", "/v2/models/counter", headers=BEARER).json()
    assert list(described) == ["name", "versions", "platform", "inputs", "outputs"]
    with calls.channel(guarded) as opened:
        ask = opened.unary_unary("/inference.GRPCInferenceService/ModelMetadata")
        assert b"counter" in ask(b"\x0a\x07counter", metadata=list(BEARER.items()))


def test_a_route_sends_a_user_to_one_arm_on_both_transports(guarded):
    arms = set()
    for user in range(12):
        reply = rest(guarded, "/ab:predict", {"inputs": {"user": [user], "x": [10], "boost": [100]}})
        arms.add(arm := reply.headers["served-by"])
        inputs = X | {"user": tensor("DT_INT64", 1, int64_val=[user]), "boost": tensor(1, 1, float_val=[100])}
        wanted = [{"old": 10, "new": 110}[arm]]
        assert reply.json()["outputs"] == list(predict(guarded, "ab", inputs).outputs["score"].float_val) == wanted
    assert arms == {"old", "new"}
    assert {"ab", "counter"} < set(answer(guarded, "")["models"])


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}])
def test_every_call_needs_the_token(guarded, headers):
    for path, body in ("", None), ("/counter", None), ("/counter/metadata", None), ("/counter:predict", {"inputs": 1}):
        assert refusal(guarded, path, body, headers)[0] == 401
    for method in (PREDICT, METADATA, STATUS):
        assert rpc(guarded, method, request("counter", {}), headers)[0] == "UNAUTHENTICATED"


def test_the_limits_are_those_of_the_other_routes(guarded):
    assert refusal(guarded, "/counter:predict", b"", BEARER | {"content-length": str(2**24 + 1)})[0] == 413
    assert rpc(guarded, PREDICT, bytes(2**24 + 1))[0] == "RESOURCE_EXHAUSTED"
    assert "--max-string-bytes" in refusal(guarded, "/text:predict", {"inputs": ["x" * 2001]})[1]
    assert "--max-string-bytes" in predict(guarded, "text", {"text": tensor(7, 1, string_val=[b"x" * 2001])})[1]
    assert refusal(guarded, "/late:predict", {"inputs": [[1]]})[0] in (503, 504)
    assert predict(guarded, "late", X)[0] in ("UNAVAILABLE", "DEADLINE_EXCEEDED")


def test_calls_give_back_their_bytes_however_they_end(guarded):
    """Each round holds over a third of --max-bytes-in-flight."""
    large = {"x": tensor("DT_DOUBLE", 750_000, double_val=[1])}
    for _ in range(3):
        assert predict(guarded, "total", large).outputs["x_out"].float_val == [750_000]
        assert predict(guarded, "total", large, ["absent"])[0] == "INVALID_ARGUMENT"
        assert "takes 6000000 bytes" in predict(guarded, "total", {"x": large["x"] | {"tensor_content": b"1"}})[1]


def test_requests_are_counted_with_the_others(guarded):
    def counts():
        samples = calls.Scrape(guarded).samples
        mine = [
            one for one in samples if (one.name, one.labels.get("model")) == ("freshrank_requests_total", "counter")
        ]
        return np.array([sum(one.value for one in mine if one.labels["outcome"] == end) for end in ("ok", "invalid")])

    before = counts()
    for value in (1, "text"):
        rest(guarded, "/counter:predict", {"instances": [value]})
    for inputs in (X, {"x": tensor("DT_FLOAT", 1, int_val=[1])}, {"other": X["x"]}):
        predict(guarded, "counter", inputs)
    assert (counts() - before).tolist() == [2, 3]


def test_reflection_describes_both_services(server):
    with calls.channel(server) as opened:
        database = ProtoReflectionDescriptorDatabase(opened)
        assert {"tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"} < {*database.get_services()}
        service = descriptor_pool.DescriptorPool(database).FindServiceByName("tensorflow.serving.PredictionService")
        assert service.methods_by_name["Predict"].input_type.fields_by_name["inputs"].number == 2
