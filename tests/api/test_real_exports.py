"""Real exports, all in one server, give their own frameworks' answers on both ports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http

from freshrank_client import Client
from session_group.tensors import datatype_of
from tests.api.calls import post, tensor

CASES = Path(__file__).parents[3] / "shared/cases"
ABOUT = {path.parent.name: json.loads(path.read_text()) for path in sorted(CASES.glob("*/about.json"))}
# `batch_dice` mixes its rows, so a part of the batch has other answers; ragged inputs have no row for each candidate.
BY_USER = [
    name for name, about in ABOUT.items() if about["user_inputs"] and name != "batch_dice" and not about.get("ragged")
]
CANDIDATES = 16

pytestmark = pytest.mark.skipif(not ABOUT, reason="the real exports are not beside the repository")


@pytest.fixture(scope="module", params=[0, pytest.param(2, marks=pytest.mark.full)], ids=["direct", "gateways"])
def exports(request, start, tmp_path_factory):
    """Each case as it is, and again as `<name>.shared` with its user inputs declared."""
    repository = tmp_path_factory.mktemp("exports")
    for model in [*ABOUT, *(f"{name}.shared" for name in BY_USER)]:
        name = model.removesuffix(".shared")
        (repository / model / "1").mkdir(parents=True)
        for path in (CASES / name).glob("model.onnx*"):
            shutil.copyfile(path, repository / model / "1" / path.name)
        if model != name:
            (repository / model / "config.yaml").write_text(f"shared_inputs: {json.dumps(ABOUT[name]['user_inputs'])}")
    with start(repository, f"--gateways={request.param}") as server:
        yield server


def over_grpc(server, model, inputs):
    with Client(server.grpc) as client:
        return client.predict(model, inputs)


def over_json(server, model, inputs):
    tensors = [tensor(name, datatype_of(array), array.shape, array.tolist()) for name, array in inputs.items()]
    reply = post(server, model, {"inputs": tensors})
    assert reply.status == 200, reply.body
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in reply.json()["outputs"]}


def over_binary_http(server, model, inputs):
    tensors = [
        tritonclient.http.InferInput(name, array.shape, datatype_of(array)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]
    with tritonclient.http.InferenceServerClient(server.http) as client:
        result = client.infer(model, tensors)
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def load(name):
    inputs = dict(np.load(CASES / name / "inputs.npz"))
    if (strings := CASES / name / "inputs.json").exists():
        inputs |= {key: np.array(values, object) for key, values in json.loads(strings.read_bytes()).items()}
    return inputs, dict(np.load(CASES / name / "expected.npz"))


def assert_answers(server, model, inputs, expected):
    for send in (over_grpc, over_json, over_binary_http):
        outputs = send(server, model, inputs)
        assert {key: array.shape for key, array in outputs.items()} == {key: a.shape for key, a in expected.items()}
        for key, array in expected.items():
            np.testing.assert_allclose(outputs[key], array, rtol=0, atol=1e-5, err_msg=f"{model} {send.__name__}")


@pytest.mark.parametrize("name", ABOUT)
def test_an_export_gives_its_frameworks_answers(exports, name):
    assert_answers(exports, name, *load(name))


@pytest.mark.parametrize("name", BY_USER)
def test_the_users_inputs_may_be_one_row_or_repeated(exports, name):
    inputs, expected = load(name)
    assert_answers(exports, f"{name}.shared", inputs, expected)
    for first in range(0, 4 * CANDIDATES, CANDIDATES):
        rows = {key: 1 if key in ABOUT[name]["user_inputs"] else CANDIDATES for key in inputs}
        request = {key: array[first : first + rows[key]] for key, array in inputs.items()}
        # A user tower has no other inputs, so its request is one row.
        answers = {key: array[first : first + max(rows.values())] for key, array in expected.items()}
        for model in (f"{name}.shared", name):
            assert_answers(exports, model, request, answers)
