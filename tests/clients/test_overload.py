"""The retry budget and the server's pushback, which keep a client from adding to an overload."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from freshrank_client import Client, UnavailableError
from tests.clients.test_routing import PASSED_OVER_S, PREDICT, reach
from tests.support.calls import until

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries

BUDGETED_RETRIES = 19


def overload(driver, *servers, pushback_ms="0"):
    """Fifty calls, all refused. Returns the number of attempts."""
    for server in servers:
        server.calls.clear()
        server.failures, server.pushback_ms = ["UNAVAILABLE"] * 1000, pushback_ms
    assert {answer.get("error") for answer in driver.together(50, **PREDICT)} == {"unavailable"}
    for server in servers:
        server.failures = []
    return sum(len(server.calls) for server in servers)


@pytest.mark.parametrize("pushback_ms", [None, "5"])
def test_overloaded_replicas_get_few_retries(driver, stand_in, pushback_ms):
    servers = [stand_in(), stand_in()]
    driver.connect(*(server.address for server in servers))
    reach(driver, *servers)
    # Until each replica has refused once, it counts as healthy, and a retry there is free.
    assert 50 + BUDGETED_RETRIES <= overload(driver, *servers, pushback_ms=pushback_ms) <= 100 + BUDGETED_RETRIES


def test_successes_restore_the_budget(driver, stand_in):
    server = stand_in()
    driver.connect(server.address)
    assert overload(driver, server) == 50 + BUDGETED_RETRIES
    server.failures = ["UNAVAILABLE"]
    assert driver.call(**PREDICT)["error"] == "unavailable"
    driver.together(211, **PREDICT)
    server.failures = ["UNAVAILABLE"]
    assert driver.call(**PREDICT).get("version") == 1


def test_a_spent_budget_loses_no_call_to_a_restart_or_to_a_replica_that_is_behind(driver, stand_in):
    server = stand_in()
    driver.connect(server.address, max_attempts=100)
    overload(driver, server)
    server.failures, server.pushback_ms = ["CANCELLED"] * 3, None
    assert driver.call(**PREDICT).get("version") == 1
    with ThreadPoolExecutor(1) as thread:
        server.stop()
        assert driver.call(op="ready") == {"ready": False}
        answer = thread.submit(driver.call, **PREDICT, min_version=2)
        restarted = stand_in(server.address)
        until(lambda: len(restarted.calls) >= 2 or answer.done())
        restarted.version = 2
        assert answer.result().get("version") == 2


def test_a_retry_on_a_healthy_replica_needs_no_budget(driver, stand_in):
    draining, healthy = stand_in(), stand_in()
    driver.connect(draining.address, healthy.address)
    reach(driver, draining, healthy)
    overload(driver, draining, healthy)
    quiet_at = time.monotonic() + PASSED_OVER_S
    until(lambda: time.monotonic() > quiet_at)
    draining.calls.clear()
    draining.failures = ["UNAVAILABLE"] * 1000
    assert [answer.get("version") for answer in driver.together(50, **PREDICT)] == [1] * 50
    assert draining.calls


def test_a_retry_waits_as_long_as_the_server_asks(driver, stand_in):
    server = stand_in()
    server.failures, server.pushback_ms = ["UNAVAILABLE"], "200"
    driver.connect(server.address)
    assert driver.call(**PREDICT).get("version") == 1
    assert server.calls[1].time - server.calls[0].time >= 0.2


@pytest.mark.parametrize("pushback_ms", ["-1", "soon", "600000"])
def test_no_retry_is_made_that_the_server_forbids_or_puts_past_the_deadline(driver, stand_in, pushback_ms):
    server = stand_in()
    server.failures, server.pushback_ms = ["UNAVAILABLE"], pushback_ms
    driver.connect(server.address)
    assert (driver.call(**PREDICT).get("error"), len(server.calls)) == ("unavailable", 1)


def test_one_replicas_pushback_does_not_hold_up_a_retry_on_another(driver, stand_in):
    overloaded, healthy = stand_in(), stand_in()
    driver.connect(overloaded.address, healthy.address)
    reach(driver, overloaded, healthy)
    overloaded.calls.clear()
    overloaded.failures, overloaded.pushback_ms = ["UNAVAILABLE"] * 1000, "600000"
    reach(driver, overloaded)


@pytest.fixture(scope="module")
def refusals(start, tmp_path_factory):
    """The server's own words when it has no version to serve. The clients tell them from an overload by their text."""
    (folder := tmp_path_factory.mktemp("models") / "m" / "1").mkdir(parents=True)
    (folder / "model.onnx").write_bytes(b"not yet copied")
    texts = []
    with (
        start(folder.parent, "--drain-delay-s=0", wait_ready=False) as server,
        Client(server.grpc, retries=0) as client,
    ):
        until(server.status)
        for min_version in (None, 2):
            with pytest.raises(UnavailableError) as caught:
                client.predict("m", PREDICT["inputs"], min_version=min_version)
            texts.append(str(caught.value))
    return texts


@pytest.mark.full
def test_a_spent_budget_loses_no_call_to_a_replica_that_is_loading(driver, stand_in, refusals):
    server = stand_in()
    driver.connect(server.address)
    overload(driver, server)
    for text in refusals:
        server.failures, server.pushback_ms, server.reason = ["UNAVAILABLE"] * 2, None, text
        assert driver.call(**PREDICT).get("version") == 1, text


def test_a_channel_that_a_tracing_library_has_wrapped_still_retries(stand_in, monkeypatch):
    class Tracer(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            return continuation(details, request)

    plain = grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *given: grpc.intercept_channel(plain(*given), Tracer()))
    server = stand_in()
    server.failures, server.pushback_ms = ["UNAVAILABLE"] * 1000, "0"
    with Client(server.address, retries=100) as client, pytest.raises(UnavailableError):
        client.predict("m", PREDICT["inputs"])
    assert len(server.calls) == 1 + BUDGETED_RETRIES
