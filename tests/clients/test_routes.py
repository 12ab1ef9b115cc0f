"""Every client on a route whose arms are at different versions."""

import pytest

from tests.api.calls import Scrape
from tests.support import routes

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries


@pytest.fixture(scope="session")
def route_server(start, tmp_path_factory):
    with start(routes.write_repository(tmp_path_factory.mktemp("models")), "--drain-delay-s=0") as server:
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
