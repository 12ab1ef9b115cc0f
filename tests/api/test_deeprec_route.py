import base64
import gzip
import hashlib
import hmac
import json
import os
import struct
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from freshrank import Publisher
from freshrank.api.http.deeprec import codec as deeprec_codec
from freshrank.api.http.deeprec.codec import PredictRequest, PredictResponse
from tests.api import models
from tests.support.calls import until

ROOT = Path(__file__).parents[2]
TOKEN = "YS10b2tlbg=="
EAS_VERSION = "0.36"
FIELDS = {1: "float_val", 2: "double_val", 7: "string_val", 9: "int64_val", 10: "bool_val"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return models.write_repository(
        tmp_path_factory.mktemp("models"), ranker=models.ranker(), types=models.every_type("UINT64")
    )


@pytest.fixture(scope="module", params=[0, 1], ids=["direct", "gateway"])
def server(request, start, repository, tmp_path_factory):
    (token := tmp_path_factory.mktemp("secrets") / "token").write_text(TOKEN + "\n")
    with start(repository, f"--gateways={request.param}", f"--token-file={token}", "--max-request-bytes=65536") as one:
        yield one
        assert "Traceback" not in one.log()


@pytest.fixture(scope="module")
def post(server):
    def send(model, body, headers=None):
        return http.post(
            f"/api/predict/{model}", content=body, headers=sign(model, body) if headers is None else headers
        )

    with httpx.Client(base_url=f"http://{server.http}", trust_env=False, timeout=60) as http:
        yield send


def sign(model, body, token=TOKEN, hours=0):
    headers = {
        "Content-MD5": hashlib.md5(body).hexdigest(),
        "Content-Type": "application/octet-stream",
        "Date": formatdate(time.time() + 3600 * hours, usegmt=True),
    }
    text = "\n".join(["POST", *headers.values(), f"/api/predict/{model}"])
    signature = base64.b64encode(hmac.digest(token.encode(), text.encode(), "sha1")).decode()
    return headers | {"Authorization": f"EAS {signature}"}


def request_of(inputs, fetch=()):
    request = PredictRequest(signature_name="serving_default", output_filter=fetch)
    for name, (dtype, shape, values) in inputs.items():
        request.inputs[name].dtype = dtype
        request.inputs[name].array_shape.dim.extend(shape)
        getattr(request.inputs[name], FIELDS.get(dtype, "int_val")).extend(values)
    return request.SerializeToString()


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {
        name: np.array(getattr(array, FIELDS.get(array.dtype, "int_val"))[:], object).reshape(array.array_shape.dim[:])
        for name, array in PredictResponse.FromString(response.content).outputs.items()
    }


GOOD = request_of({"item_id": (9, [2], [3, 99])})


def test_the_bytes_on_the_wire_are_deeprecs(post):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    ids = b"\x08\x09" + field(2, field(1, b"\x01")) + field(7, b"\x19")
    response = post("ranker", field(1, b"s") + field(2, field(1, b"item_id:0") + field(2, ids)) + field(3, b"score:0"))
    (score,) = struct.unpack("<f", response.content[-4:])
    array = b"\x08\x01" + field(2, field(1, b"\x01\x01")) + field(3, struct.pack("<f", score))
    assert response.content == field(1, field(1, b"score:0") + field(2, array))
    assert (score, response.headers["model-version"]) == (pytest.approx(models.scores([25]).item()), "1")


def test_every_type_keeps_its_extremes(post):
    numbers = {"FP32": 1, "FP64": 2, "INT32": 3, "UINT8": 4, "INT16": 5, "INT8": 6, "BYTES": 7, "INT64": 9}
    numbers |= {"BOOL": 10, "UINT16": 17, "UINT32": 9, "FP16": 1}
    arrays = {name: array for name, array in models.every_type_inputs().items() if name in numbers}
    inputs = {name: (numbers[name], array.shape, array.ravel().tolist()) for name, array in arrays.items()}
    outputs = outputs_of(post("types", request_of(inputs)))
    assert {name: array.tolist() for name, array in outputs.items()} == {
        f"{name}_out": array.tolist() for name, array in arrays.items()
    }
    fetch = ["BOOL_out", "BOOL_out:0", "BOOL_out"]
    assert set(outputs_of(post("types", request_of(inputs, fetch)))) == set(fetch)


def test_a_caller_may_sign_in_any_time_zone_or_show_the_token(post):
    for headers in (
        sign("ranker", GOOD, hours=14),
        sign("ranker", GOOD, hours=-12),
        {"Authorization": TOKEN},
        {"Authorization": f"Bearer {TOKEN}"},
    ):
        scores = outputs_of(post("ranker", GOOD, headers))["score"].astype(float)
        np.testing.assert_allclose(scores, models.scores([3, 99]), rtol=1e-6)
    packed = gzip.compress(GOOD)
    assert "score" in outputs_of(post("ranker", packed, sign("ranker", packed) | {"Content-Encoding": "gzip"}))


def test_a_signature_holds_only_for_its_token_model_body_and_day(post):
    other = request_of({"item_id": (9, [1], [4])})
    for headers in (
        {},
        {"Authorization": "EAS"},
        {"Authorization": TOKEN[:-1]},
        sign("ranker", GOOD, token="another"),
        sign("types", GOOD),
        sign("ranker", GOOD, hours=-16),
        sign("ranker", other) | {"Content-MD5": hashlib.md5(GOOD).hexdigest()},
    ):
        assert post("ranker", GOOD, headers).status_code == 401, headers
    assert "Content-MD5" in post("ranker", GOOD, sign("ranker", other)).json()["error"]


@pytest.mark.parametrize(
    ("model", "body", "status", "cause"),
    [
        ("ranker", b'{"inputs": []}', 400, "PredictRequest"),
        ("ranker", b"", 400, "item_id"),
        ("ranker", request_of({"item": (9, [1], [1])}), 400, "item_id"),
        ("ranker", request_of({"item_id": (9, [1], [1]), "item_id:0": (9, [1], [2])}), 400, "more than once"),
        ("ranker", request_of({"item_id": (9, [10**12], [1])}), 400, "not 1 in int64_val"),
        ("ranker", request_of({"item_id": (9, [-1], [1])}), 400, "negative"),
        ("ranker", request_of({"item_id": (8, [1], [1])}), 400, "dtype 8"),
        ("ranker", request_of({"item_id": (6, [1], [300])}), 400, "300 is outside INT8"),
        ("ranker", request_of({"item_id": (1, [1], [1.5])}), 400, "1.5"),
        ("ranker", request_of({"item_id": (9, [1], [5000])}), 400, "5000"),
        ("ranker", request_of({"item_id": (9, [1], [1])}, ["scores"]), 400, "scores"),
        ("ranker", bytes(65537), 413, "65536"),
        ("absent", GOOD, 404, "absent"),
        ("ranker/more", GOOD, 404, "path"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_bad_request_is_refused_with_the_cause(post, model, body, status, cause):
    response = post(model, body)
    assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


def test_callers_outlive_an_export_that_renames_an_input(post, repository, tmp_path):
    def publish(name):
        onnx.save(models.echo(**{name: (onnx.TensorProto.INT64,)}), tmp_path / "model.onnx")
        with Publisher(repository / tmp_path.name) as publisher:
            return str(publisher.publish(tmp_path / "model.onnx"))

    def version():
        response = post(tmp_path.name, request_of({"x": (9, [1], [5])}))
        assert response.status_code in (200, 404, 503), response.text
        return response.headers.get("model-version")

    for name in ("x", "x:0"):
        published = publish(name)
        until(lambda published=published: version() == published)


def test_the_committed_descriptors_are_those_of_the_proto_file(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", f"--descriptor_set_out={tmp_path / 'fresh'}"]
    subprocess.run([*protoc, "deeprec/predict.proto"], cwd=ROOT, check=True)
    fresh, committed = map(
        FileDescriptorSet.FromString, ((tmp_path / "fresh").read_bytes(), deeprec_codec._DESCRIPTORS)
    )
    assert fresh == committed, "run the command at the top of proto/deeprec/predict.proto"


@pytest.fixture(scope="module")
def eas_python():
    """The client is under the GPL and pins an old protobuf, so it has a venv of its own."""
    venv = ROOT / f".tools/eas-prediction-{EAS_VERSION}"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", f"eas-prediction=={EAS_VERSION}"], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"


@pytest.mark.full
def test_the_unmodified_eas_client_works_from_another_time_zone(server, eas_python):
    command = [eas_python, "-I", Path(__file__).with_name("eas_caller.py"), f"http://{server.http}", TOKEN]
    results = json.loads(subprocess.check_output(command, env=os.environ | {"TZ": "CST-8"}))
    right = {"shape": [2, 1], "values": pytest.approx(models.scores([3, 99]).ravel().tolist())}
    assert results == {
        "signed": right,
        "bare token": right,
        "wrong token": {"status": 401},
        "no token": {"status": 401},
        "unknown id": {"status": 400},
    }
