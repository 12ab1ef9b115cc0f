"""The OpenAPI pages, and the HTTP port under requests generated from them."""

import json
import re
import shutil
from urllib.parse import quote

import numpy as np
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from freshrank import Publisher
from tests.api.calls import get, request
from tests.support.models import Net, ranker, save
from tests.support.shared import CASES, NAMES, needs_cases

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


def test_the_page_takes_all_its_files_from_the_server(server):
    page = get(server.http, "/docs")
    files = [name for name in re.findall(r'(?:src|href)="([^"]+)"', page.body.decode()) if name != "data:,"]
    assert [get(server.http, f"/{name}").status for name in files] == [200] * 3
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert get(server.http, "/docs/..%2F__init__.py").status == 404


def working_examples(server, names):
    paths, examples = get(server.http, "/openapi.json").json()["paths"], {}
    for name in names:
        path = f"/v2/models/{quote(name)}/infer"
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        reply = request(server.http, "POST", path, json.dumps(example))
        assert reply.status == 200, (name, reply.body)
        examples[name] = {tensor["name"]: tensor for tensor in example["inputs"]}
    return examples


def test_every_models_example_works(server):
    assert working_examples(server, [model.name for model in server.status()])


def test_examples_work_with_keys_a_fixed_length_and_a_route_and_show_no_users_history(start, tmp_path):
    net = Net()
    looked_up = net.Gather(net.weight("item", 9, 2), net.input("history", np.int64, "batch", "length"))
    fixed = net.model(score=net.MatMul(net.Reshape(looked_up, net.constant([0, 20])), net.weight("head", 20, 1)))
    root, export = tmp_path / "models", save(ranker(), tmp_path / "ranker.onnx")
    Publisher(root / "fixed length").publish(save(fixed, tmp_path / "fixed.onnx"))
    Publisher(root / "keyed").publish(export, keys={"user_id": [f"user {row}" for row in range(50)]})
    Publisher(root / "warm").publish(export)
    real = {"user_id": [3], "history": [[7, 5, 9]], "item_id": [4, 8], "price": [[0.1], [2.5]]}
    (root / "warm" / "warmup.json").write_text(json.dumps(real))
    (root / "home").mkdir()
    (root / "home" / "config.yaml").write_text("split: {keyed: 1}")
    with start(root, "--gateways=0") as server:
        examples = working_examples(server, ["fixed length", "keyed", "warm", "home"])
    assert examples["fixed length"]["history"]["shape"] == [2, 10]
    assert [examples["warm"][name]["data"] for name in ("history", "price")] == [[5, 5, 5], [0.1, 0.1]]


@pytest.mark.full
@needs_cases
def test_the_example_of_each_real_export_works(start, tmp_path):
    for name in NAMES:
        shutil.copytree(CASES / name, tmp_path / name / "1", ignore=shutil.ignore_patterns("next*", "*.npz", "*.json"))
    with start(tmp_path, "--gateways=0") as server:
        assert working_examples(server, NAMES)


@pytest.mark.parametrize("examples", [60, pytest.param(400, marks=pytest.mark.full)])
def test_generated_requests_get_no_server_error_and_replies_fit_the_description(
    server, examples, monkeypatch, tmp_path
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    description = get(server.http, "/openapi.json").json()
    paths = description["paths"]
    valid = paths["/v2/models/ranker/infer"]["post"]["requestBody"]["content"]["application/json"]["example"]
    description["paths"] = {path: item for path, item in paths.items() if "{" in path or "/infer" not in path}
    schema = schemathesis.openapi.from_dict(description)
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    operations += [operation for operation in operations if operation.path.endswith("/infer")] * 4
    cases = [operation.as_strategy(mode) for operation in operations for mode in schemathesis.GenerationMode]
    statuses = set()

    @settings(derandomize=True, deadline=None, database=None, max_examples=examples, suppress_health_check=HealthCheck)
    @given(st.one_of(cases), st.sampled_from(["as it is", "a real model", "real inputs"]))
    def call(case, realism):
        # A generated name is never a model's, so left alone every request would end at the same 404.
        if realism != "as it is" and "model" in (case.path_parameters or {}):
            case.path_parameters |= {"model": "ranker", "version": 1}
            if realism == "real inputs" and isinstance(case.body, dict):
                case.body = case.body | {"inputs": valid["inputs"]}
        response = case.call(base_url=f"http://{server.http}", allow_redirects=False, timeout=60)
        statuses.add(response.status_code)
        if response.status_code not in (503, 504):  # the right answers to a generated min_version or timeout
            case.validate_response(response, checks=CHECKS)

    call()
    assert statuses >= {200, 400, 404}
