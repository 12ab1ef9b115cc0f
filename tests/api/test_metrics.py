import numpy as np
import pytest

import freshrank
from freshrank_client import Client, InvalidRequestError, NotFoundError
from freshrank_client import _messages as messages
from tests.api import models
from tests.api.calls import Scrape, gateways_of, get, grpc_refusal, infer, post, rank_body, wait_until

REQUESTS = "freshrank_requests_total"


def test_each_request_is_counted_once_wherever_it_ends(server, client, request_limit):
    undecodable = messages.ModelInferRequest(model_name="ranker", raw_input_contents=[b"stray"]).SerializeToString()
    before = Scrape(server)
    for _ in range(5):
        client.predict("ranker", {"item_id": [1]})
        post(server, "ranker", rank_body(1))
        with pytest.raises(InvalidRequestError):
            client.predict("ranker", {"item_id": [5000]})
        grpc_refusal(server, undecodable)
        post(server, "ranker", b"{")
        post(server, "ranker/versions/9", rank_body(1))
    post(server, "ranker", None, {"Content-Length": request_limit + 1})
    after = Scrape(server)

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    expected = {"ok": 10, "invalid": 15, "not_found": 5, "too_large": 1}
    assert {outcome: rise(REQUESTS, model="ranker", outcome=outcome) for outcome in expected} == expected
    assert rise(REQUESTS) == 31
    seconds = {}
    for stage in ("total", "queue", "compute"):
        assert rise("freshrank_request_duration_seconds_count", model="ranker", stage=stage) == 10
        seconds[stage] = rise("freshrank_request_duration_seconds_sum", model="ranker", stage=stage)
    assert 0 < seconds["compute"] <= seconds["queue"] + seconds["compute"] <= seconds["total"]


def test_errors_batches_and_scores_are_counted(server):
    def divide(a, b):
        return infer(server, "grpc", "divide", {"a": np.array(a, np.float32), "b": np.array(b, np.float32)})

    def rise(name, **labels):
        return after.total(f"freshrank_{name}", **labels) - before.total(f"freshrank_{name}", **labels)

    divide([1], [1])
    before = Scrape(server)
    divide([1, 1, 3, 0, 1, -1], [4, 2, 4, 0, 0, 0])
    infer(server, "http", "ranker", {"item_id": [5000]})
    infer(server, "stream", "ranker", {"other": [1]})
    after = Scrape(server)
    assert [rise("request_errors_total", cause=cause) for cause in ("unknown_id", "invalid", "internal")] == [1, 1, 0]
    assert [rise("request_batch_rows_bucket", model="divide", le=bound) for bound in ("4.0", "8.0")] == [0, 1]
    assert rise("non_finite_scores_total", model="divide", output="quotient") == 3
    assert [rise("scores_bucket", model="divide", le=bound) for bound in ("0.2", "0.5", "+Inf")] == [0, 2, 3]
    assert (rise("scores_count", model="divide"), rise("scores_sum", model="divide")) == (3, pytest.approx(1.5))
    assert rise("model_version_age_seconds", model="divide") > 0
    assert (after.total("freshrank_resident_memory_bytes", process="gateways") > 0) == bool(gateways_of(server))


def test_unknown_model_names_add_no_series(server, client):
    before = Scrape(server)
    for number in range(50):
        post(server, f"http{number}", rank_body(1) if number % 2 else b"{")
        with pytest.raises(NotFoundError):
            client.predict(f"grpc{number}", {"item_id": [1]})
    after = Scrape(server)
    assert after.series() == before.series()
    assert after.total(REQUESTS, model="") - before.total(REQUESTS, model="") == 100


def test_the_gauges_say_what_the_status_says(server, client):
    client.predict("ranker", {"item_id": [1, 2]})
    status, scrape = get(server.admin, "/models/ranker").json(), Scrape(server)
    assert "ranker" in [model["name"] for model in get(server.admin, "/models").json()]
    assert (status["state"], status["version"]) == ("ready", 1)
    assert scrape.total("freshrank_model_state", model="ranker", state="ready") == 1
    assert scrape.total("freshrank_model_version", model="ranker") == 1
    assert scrape.total("freshrank_model_table_bytes", model="ranker") == status["table_bytes"] > 0
    assert scrape.total("freshrank_table_rows", model="ranker", table="items") == len(models.TABLE)
    rows = sum(session["rows"] for session in status["sessions"])
    assert scrape.total("freshrank_session_rows_total", model="ranker") == rows >= 2
    assert scrape.total("freshrank_gateways") == len(gateways_of(server))


@pytest.mark.parametrize(
    ("gateways", "respawns", "versions"), [(2, 2, 8), pytest.param(4, 50, 200, marks=pytest.mark.full)]
)
@pytest.mark.full
def test_totals_stay_exact_and_series_steady_as_gateways_and_versions_come_and_go(
    start, tmp_path, gateways, respawns, versions
):
    publisher = freshrank.Publisher(tmp_path / "live/ranker")
    publisher.publish(models.write_repository(tmp_path, export=models.ranker()) / "export/1/model.onnx")
    series = []
    with start(tmp_path / "live", f"--gateways={gateways}") as server:
        for respawn in range(1, respawns + 1):
            with Client(server.grpc) as client:
                for _ in range(versions // respawns):
                    version = publisher.update(rows={"items": ([0], np.full((1, 4), respawn, np.float32))})
                    client.wait_for_version("ranker", version)
                    assert client.predict("ranker", {"item_id": [0]})["score"].item() == 4 * respawn
                    assert post(server, "ranker", rank_body(0)).json()["model_version"] == str(version)
            gateways_of(server)[respawn % gateways].kill()
            wait_until(lambda count=respawn: Scrape(server).total("freshrank_gateway_restarts_total") == count)
            wait_until(lambda: Scrape(server).total("freshrank_gateways") == gateways)
            series.append(Scrape(server).series())
        scrape = Scrape(server)
    assert scrape.total(REQUESTS) == scrape.total(REQUESTS, model="ranker", outcome="ok") == 2 * versions
    assert scrape.total("freshrank_model_version") == versions + 1
    assert series[0] == series[-1]
