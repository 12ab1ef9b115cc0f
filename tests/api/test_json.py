"""JSON as people send it, and its numbers."""

import codecs
import json

import numpy as np
import pytest

from tests.api.calls import get, post, rank_body, request, tensor

ID = tensor("id", "INT64", [2, 1], [3, 4])
X = tensor("x", "FP32", [2, 2], [1.0, 2.0, 3.0, 4.5])
CLEAN = {"inputs": [ID, X]}
TEXT = json.dumps(CLEAN, indent=2)


def with_id(text):
    """A request whose one id is written exactly as `text`."""
    body = {"inputs": [tensor("id", "INT64", [1, 1], ["?"]), tensor("x", "FP32", [1, 2], [0, 0])]}
    return json.dumps(body).replace('"?"', text).encode()


FORMS = {
    "clean": CLEAN,
    "byte order mark": codecs.BOM_UTF8 + TEXT.encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 with no mark": TEXT.encode("utf-16-be"),
    "UTF-32": TEXT.encode("utf-32"),
    "CRLF and blank lines": ("\n" + TEXT + "\n\n").replace("\n", "\r\n").encode(),
    "nested": {"inputs": [ID | {"data": [[3], [4]]}, X | {"data": [[1.0, 2.0], [3.0, 4.5]]}]},
    "3 for 3.0": {"inputs": [ID, X | {"data": [1, 2, 3, 4.5]}]},
    "3.0 for an id": {"inputs": [ID | {"data": [3.0, 4]}, X]},
    "3.0 in a shape": {"inputs": [ID | {"shape": [2.0, 1]}, X]},
    "INT32 for INT64": {"inputs": [ID | {"datatype": "INT32"}, X]},
    "[N] for [N, 1]": {"inputs": [ID | {"shape": [2]}, X]},
    "lower case datatype": {"inputs": [ID | {"datatype": "int64"}, X]},
    "another order": {"inputs": [X, ID]},
    "nulls and extras": {"id": None, "outputs": None, "parameters": None, "note": 1, "inputs": [ID, X]},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_writing_a_request_gives_the_same_answer(server, form):
    assert post(server, "echo", FORMS[form]).outputs() == {"id_out": [3, 4], "x_out": X["data"]}


@pytest.mark.parametrize("content_type", ["application/json; charset=utf-8", "application/x-www-form-urlencoded"])
def test_the_content_type_is_not_needed_to_read_a_request(server, content_type):
    assert post(server, "echo", CLEAN, {"Content-Type": content_type}).outputs()["id_out"] == [3, 4]


def test_grpc_takes_the_same_liberties(client):
    result = client.predict("echo", {"x": np.ones((2, 2), np.float32), "id": np.array([3, 2**31 - 1], np.int32)})
    assert result["id_out"].dtype == np.int64
    assert result["id_out"].tolist() == [[3], [2**31 - 1]]


@pytest.mark.parametrize("value", [2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63)])
def test_large_ids_are_exact(server, client, value):
    assert post(server, "echo", with_id(str(value))).outputs()["id_out"] == [value]
    assert post(server, "echo", with_id(f"{value}.0")).outputs()["id_out"] == [value]
    assert client.predict("echo", {"id": [[value]], "x": np.zeros((1, 2), np.float32)})["id_out"].item() == value


@pytest.mark.parametrize("text", ["1.5", "true", str(2**63), "3.0000000000000000001", "null", '"7"', "1E+999999999"])
def test_an_id_is_refused_rather_than_rounded(server, text):
    reply = post(server, "echo", with_id(text))
    assert reply.status == 400
    assert f'input "id": {text} is ' in reply.json()["error"]


def test_outputs_that_are_not_finite_are_strings_and_the_rest_equal_grpcs(server, client):
    a, b = [0, 1, -1, 555557.5, 1], [0, 0, 0, 1, 3]
    body = {"inputs": [tensor("a", "FP32", [5], a), tensor("b", "FP32", [5], b)]}
    in_json = post(server, "divide", body).outputs()["quotient"]
    over_grpc = client.predict("divide", {"a": np.float32(a), "b": np.float32(b)})["quotient"]
    assert in_json[:4] == ["NaN", "Infinity", "-Infinity", 555557.5]
    np.testing.assert_array_equal(np.array(in_json, np.float64), over_grpc)


def test_the_strings_for_infinity_are_read_too(server):
    body = {"inputs": [tensor("a", "FP32", [2], [1, 1]), tensor("b", "FP32", [2], ["Infinity", 2])]}
    assert post(server, "divide", body).outputs() == {"quotient": [0, 0.5]}


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (b"", "not valid JSON"),
        (TEXT[:-5].encode(), "not valid JSON"),
        (with_id("NaN"), '"NaN" is not a whole number'),
        ({"instances": []}, "`inputs`"),
        ({"inputs": [ID, {"name": "x", "shape": [1], "data": [1]}]}, "`datatype` - at `$.inputs[1]`"),
        ({"inputs": [ID, X | {"datatype": "float"}]}, 'input "x": datatype "FLOAT" is not one of'),
        ({"inputs": [ID, X | {"data": [1, 2, 3]}]}, 'input "x": shape [2, 2] takes 4 values, not 3'),
        ({"inputs": [ID, X | {"data": [[1, 2, 3], [4]]}]}, 'input "x": the rows of its data differ'),
        ({"inputs": [ID, X | {"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}]}, "nested as [2, 3]"),
        ({"inputs": [ID, X | {"data": [1, 2, 3, 1e39]}]}, 'input "x": 1e+39 is outside FP32'),
        ({"inputs": [ID, X | {"data": [1, 2, 3, False]}]}, 'input "x": false is not a number'),
        ({"inputs": [ID, X | {"data": None}]}, 'input "x": give it either "data"'),
        ({"inputs": [ID, X, X]}, 'input "x" is named 2 times'),
        ({"inputs": [ID]}, '"x"'),
        (CLEAN | {"outputs": [{"name": "x_out", "parameters": {"shared_memory_region": 2}}]}, "shared_memory_region"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(server, body, text):
    reply = post(server, "echo", body)
    assert reply.status == 400
    assert text in reply.json()["error"]


def test_bare_nan_is_limited_and_is_not_a_string(server):
    reply = post(server, "echo", with_id("NaN," * 2**20 + "NaN"))
    assert (reply.status, "NaN or infinite" in reply.json()["error"]) == (413, True)
    reply = post(server, "types", {"inputs": [tensor("BYTES", "BYTES", [1, 2], ["a", float("nan")])]})
    assert (reply.status, "are not strings" in reply.json()["error"]) == (400, True)


def test_a_reply_names_its_model_version_and_id_and_has_only_the_chosen_outputs(server):
    reply = post(server, "echo/versions/1", CLEAN | {"id": "a\nb", "outputs": [{"name": "id_out"}]})
    assert reply.json() == {
        "model_name": "echo",
        "model_version": "1",
        "id": "a\nb",
        "outputs": [tensor("id_out", "INT64", [2, 1], [3, 4])],
    }


def test_every_error_is_json(server):
    replies = [
        post(server, "absent", rank_body(1)),
        post(server, "ranker/versions/9", rank_body(1)),
        post(server, "ranker/versions/newest", rank_body(1)),
        get(server.http, "/v2/models/absent/ready"),
        get(server.http, "/elsewhere"),
        get(server.http, "/v2/models/ranker/infer"),
        request(server.http, "POST", "/v2/health/live"),
        get(server.admin, "/models/absent"),
    ]
    assert [reply.status for reply in replies] == [404, 404, 400, 404, 404, 405, 405, 404]
    assert all(list(reply.json()) == ["error"] for reply in replies)


def test_probes_have_bodies(server):
    assert get(server.http, "/v2/health/live").json() == {"live": True}
    assert get(server.http, "/v2/health/ready").json() == {"ready": True}
    assert get(server.http, "/v2/models/echo/versions/1/ready").json() == {"name": "echo", "ready": True}
