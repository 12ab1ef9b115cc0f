"""A route's name on every transport of a real server, through a gateway."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from freshrank.api.http.deeprec.codec import PredictRequest, PredictResponse
from freshrank.cli import app
from freshrank.processor.routing.split import Split
from freshrank_client import Client, NotFoundError, UnavailableError
from tests.api import calls
from tests.support import routes

ARMS = [Split("ab", {"old": 1, "new": 1}).choose(b"%d" % user) for user in range(8)]
FIRST_SCORE = {"old": 0, "new": 100}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return routes.write_repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(start, repository):
    with start(repository, "--gateways=1", "--drain-delay-s=0") as running:
        yield running
        assert "Traceback" not in running.log()


def test_a_user_has_one_arm_by_input_or_by_parameter(server, transport):
    assert set(ARMS) == {"old", "new"}
    for user, arm in enumerate(ARMS):
        for inputs, parameters in (
            (routes.request(user), {}),
            (routes.request(), {"user": (int, str, float)[user % 3](user)}),
        ):
            outcome = calls.infer(server, transport, "ab", inputs, **parameters)
            assert (outcome.outputs["score"][0], outcome.version) == (FIRST_SCORE[arm], routes.VERSIONS[arm])


def test_replies_name_the_model(server, client):
    for user, arm in enumerate(ARMS):
        assert client.predict("ab", routes.request(user)).served_by == arm
        tensors = [calls.tensor(name, "FP32", [1], [0]) for name in ("x", "boost")]
        reply = calls.post(server, "ab", {"inputs": tensors, "parameters": {"user": user}}).json()
        assert (reply["model_name"], reply["parameters"]) == ("ab", {"served_by": arm})

        message = PredictRequest()
        for name, value in ("user", user), ("x:0", 0), ("boost", 100):
            message.inputs[name].MergeFrom(
                type(message.inputs[name])(dtype=1, array_shape={"dim": [1]}, float_val=[value])
            )
        reply = calls.request(server.http, "POST", "/api/predict/ab", message.SerializeToString())
        score = PredictResponse.FromString(reply.body).outputs["score"].float_val[0]
        assert (reply.headers["served-by"], score) == (arm, FIRST_SCORE[arm])
    assert client.predict("old", {"x": np.ones(1, np.float32)}).served_by is None


def test_metadata_readiness_and_the_index_have_the_route(server, client):
    metadata = client.metadata("ab")
    assert (metadata.name, metadata.platform, metadata.versions) == ("ab", "route", (2, 7))
    assert {tensor.name for tensor in client.metadata("trial").inputs} == {"x", "boost"}
    assert [tensor.name for tensor in client.metadata("ab", version=7).inputs] == ["x"]
    assert client.is_ready("ab")
    assert [calls.get(server.http, f"/v2/models/ab/versions/{n}/ready").status for n in (2, 3)] == [200, 404]
    assert calls.get(server.http, "/v2/models/ab/stats").json()["model_stats"][0]["name"] == "ab"
    assert calls.get(server.admin, "/models/ab").json()["split_by"] == "user"
    index = calls.request(server.http, "POST", "/v2/repository/index", b"{}").json()
    assert {entry["name"] for entry in index} == {"ab", "trial", "old", "new"}
    assert calls.get(server.http, "/openapi.json").status == 200


def test_a_request_for_a_version_goes_to_an_arm_that_has_it(server):
    users = [routes.request(user) for user in range(len(ARMS))]
    with Client(server.grpc, retries=0) as client:
        assert {client.predict("ab", one, version=2).served_by for one in users} == {"new"}
        assert {client.predict("ab", one, min_version=3).served_by for one in users} == {"old"}
        assert [client.predict("ab", one, parameters={"min_version.old": 7}).served_by for one in users] == ARMS
        with pytest.raises(UnavailableError, match='"new" is at version 2 here, below min_version 3'):
            client.predict("ab", users[ARMS.index("new")], parameters={"min_version.new": 3})
        with pytest.raises(NotFoundError, match="has no version 3"):
            client.predict("ab", users[0], version=3)


def test_an_arms_refusal_names_it_and_is_counted_under_it(server, transport):
    def invalid():
        return calls.Scrape(server).total("freshrank_route_requests_total", route="ab", model="new", outcome="invalid")

    before = invalid()
    outcome = calls.infer(server, transport, "ab", {"x": np.ones(1, np.float32)}, user=ARMS.index("new"))
    assert outcome.error == 'the request lacks input "boost" (model "new" is an arm of route "ab")'
    assert (outcome.code, invalid()) == ("INVALID_ARGUMENT", before + 1)


def test_a_large_json_request_may_have_inputs_that_its_arm_lacks(server):
    outcome = calls.infer(server, "http", "ab", routes.request(ARMS.index("old"), rows=100_000), top_k=1)
    assert outcome.outputs["score"].tolist() == [99_999]


def test_a_shadow_is_measured_and_its_failure_is_not_the_callers(server, client):
    def total(name, **labels):
        return calls.Scrape(server).total(f"freshrank_route_{name}", route="trial", **labels)

    def copies_ended():
        return total("requests_total", role="shadow") + total("shadow_dropped_total")

    for number, inputs in enumerate([*[routes.request(rows=12)] * 4, {"x": np.ones(1, np.float32)}], 1):
        assert client.predict("trial", inputs).served_by == "old"
        calls.wait_until(lambda number=number: copies_ended() == number)
    assert [total("requests_total", role="shadow", outcome=outcome) for outcome in ("ok", "invalid")] == [4, 1]
    assert total("requests_total", role="arm", outcome="ok") == total("requests_total", role="arm") == 5
    assert (total("shadow_score_difference_sum"), total("shadow_top_ten_overlap_sum")) == (400, 4)
    assert (total("scores_count", role="shadow"), total("request_duration_seconds_count", role="shadow")) == (48, 4)
    assert calls.Scrape(server).total("freshrank_requests_total", model="new", traffic="shadow") == 5


def test_inspect_shows_a_route(repository):
    shown = CliRunner().invoke(app, ["inspect", str(repository / "ab")]).output
    assert shown.split() == ["Route", "ab", "Arms,", "chosen", "by", "user", "old", "50%", "new", "50%"]
    report = json.loads(CliRunner().invoke(app, ["inspect", str(repository), "--model=trial", "--json"]).output)
    assert report == {"route": "trial", "split": {"old": 100}, "split_by": None, "shadow": {"new": 100}, "missing": []}


@pytest.mark.full
@pytest.mark.parametrize("target", ["url", "path"])
def test_bench_measures_a_route(server, repository, target):
    where = [f"grpc://{server.grpc}/ab", f"--admin={server.admin}"] if target == "url" else [str(repository / "ab")]
    flags = ["--scenario=single-stream", "--duration=1", "--samples=64", "--json"]
    result = json.loads(CliRunner().invoke(app, ["bench", *where, *flags]).stdout)
    assert (result["model"]["name"], result["requests"]["errors"]) == ("ab", 0)
    assert result["requests"]["answered"] > 0
