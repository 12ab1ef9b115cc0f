"""The OpenAPI pages, and the HTTP port under requests generated from them."""

import json
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.api.calls import get, request

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


def test_the_page_takes_all_its_files_from_the_server(server):
    page = get(server.http, "/docs")
    files = [name for name in re.findall(r'(?:src|href)="([^"]+)"', page.body.decode()) if name != "data:,"]
    assert [get(server.http, f"/{name}").status for name in files] == [200] * 3
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert get(server.http, "/docs/..%2F__init__.py").status == 404


def test_every_models_example_works(server):
    paths = get(server.http, "/openapi.json").json()["paths"]
    for model in server.status():
        path = f"/v2/models/{model.name}/infer"
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert request(server.http, "POST", path, json.dumps(example)).outputs()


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
