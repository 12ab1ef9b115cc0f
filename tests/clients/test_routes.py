"""Every client on a route whose arms are at different versions."""

import asyncio

import pytest

from freshrank_client import AsyncClient
from tests.api.calls import Scrape
from tests.support import routes

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries


@pytest.fixture(scope="session")
def route_server(start, tmp_path_factory):
    repository, log = routes.write_repository(tmp_path_factory.mktemp("models")), tmp_path_factory.mktemp("log")
    with start(repository, "--drain-delay-s=0", overrides=[f"prediction_log={log}"]) as server:
        yield server


def test_a_monotonic_client_keeps_each_user_on_their_arm(driver, route_server):
    def arms(op, **command):
        answers = [driver.call(op=op, model="ab", parameters={"user": str(user)}, **command) for user in range(8)]
        assert all(answer["version"] == routes.VERSIONS[answer["served_by"]] for answer in answers)
        return [answer["served_by"] for answer in answers]

    driver.connect(route_server.grpc, monotonic=True, max_attempts=1)
    assert driver.call(op="wait", model="ab", version=7, timeout_s=30) == {"version": 7}
    predicted = arms("predict", inputs=routes.request())
    assert set(predicted) == {"old", "new"}
    assert arms("rank", user={}, candidates=routes.request(), top_k=2) == predicted
    assert Scrape(route_server).total("freshrank_route_diverted_requests_total") == 0


def test_a_monotonic_client_asks_each_arm_for_the_version_that_it_has_seen(driver, stand_in):
    server = stand_in()
    driver.connect(server.address, monotonic=True)
    for server.served_by, server.version in ("old", 7), ("new", 2), ("old", 8):
        assert driver.call(op="predict", model="ab", inputs=routes.request())["served_by"] == server.served_by
    floors = [call.parameters for call in server.calls]
    assert floors == [{}, {"min_version.old": 7}, {"min_version.old": 7, "min_version.new": 2}]


def test_an_answer_has_the_id_that_the_log_gave_its_request(driver, route_server):
    driver.connect(route_server.grpc)
    predicted = driver.call(op="predict", model="ab", inputs=routes.request())
    ranked = driver.call(op="rank", model="ab", user={}, candidates=routes.request(), top_k=2)
    assert len({predicted["request_id"], ranked["request_id"]} - {""}) == 2


def test_requests_on_two_streams_never_share_an_id(route_server):
    async def first_id():
        async with AsyncClient(route_server.grpc, streams=1) as client:
            return (await client.predict("ab", routes.request())).request_id

    assert asyncio.run(first_id()) != asyncio.run(first_id())
