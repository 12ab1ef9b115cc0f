"""Retries, deadlines and the choice of replica, against servers that record what reaches them."""

import json
import socket
import time

import numpy as np
import pytest

from tests.support.calls import until

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries

PREDICT = {"op": "predict", "model": "m", "inputs": {"id": np.array([1])}}
PASSED_OVER_S = 0.5


@pytest.fixture
def closed_port():
    """Ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def reach(driver, *servers, connections=1):
    """Calls, with no failure, until each server has been reached over that many connections."""

    def reached():
        assert "error" not in driver.call(**PREDICT)
        return all(len({call.peer for call in server.calls}) >= connections for server in servers)

    until(reached)


def test_unavailable_is_retried_until_it_passes(driver, stand_in):
    server = stand_in()
    server.failures = ["UNAVAILABLE"] * 3
    driver.connect(server.address)
    assert driver.call(**PREDICT)["version"] == 1
    assert len(server.calls) == 4


@pytest.mark.parametrize("attempts", [1, 3])
def test_retries_are_bounded(driver, stand_in, attempts):
    server = stand_in()
    server.failures = ["UNAVAILABLE"] * 50
    driver.connect(server.address, max_attempts=attempts)
    answer = driver.call(**PREDICT)
    assert (answer["error"], len(server.calls)) == ("unavailable", attempts)
    assert "as arranged" in answer["text"]


def test_retries_end_with_the_deadline(driver, stand_in):
    server = stand_in()
    server.failures = ["UNAVAILABLE"] * 50
    driver.connect(server.address, max_attempts=100)
    assert driver.call(**PREDICT, timeout_s=0.3)["error"] in ("unavailable", "deadline")


def test_no_other_status_is_retried(driver, stand_in):
    kinds = {
        "INVALID_ARGUMENT": "invalid",
        "NOT_FOUND": "not_found",
        "RESOURCE_EXHAUSTED": "too_large",
        "UNAUTHENTICATED": "unauthenticated",
        "DEADLINE_EXCEEDED": "deadline",
        "INTERNAL": "server",
        "ABORTED": "server",
        "UNKNOWN": "server",
    }
    server = stand_in()
    server.failures = list(kinds)
    driver.connect(server.address)
    assert [driver.call(**PREDICT).get("error") for _ in kinds] == list(kinds.values())
    assert len(server.calls) == len(kinds)


def test_the_server_is_told_the_deadline_and_the_priority(driver, stand_in):
    server = stand_in()
    driver.connect(server.address)
    driver.call(**PREDICT, timeout_s=500, priority=2)
    driver.call(**PREDICT)
    given, default = server.calls
    assert (given.parameters, default.parameters) == ({"priority": 2}, {})
    assert default.left_s < 31 < given.left_s < 510


def test_a_call_that_a_stopping_server_drops_is_sent_again(driver, stand_in):
    server = stand_in()
    server.failures = ["CANCELLED"]
    driver.connect(server.address)
    assert (driver.call(**PREDICT).get("version"), len(server.calls)) == (1, 2)


def test_a_large_reply_arrives(driver, stand_in):
    server = stand_in()
    server.score = bytes(5 * 2**20)  # over gRPC's default limit, which would make it too_large, and not one score
    driver.connect(server.address)
    assert driver.call(**PREDICT)["error"] == "server"


def test_calls_spread_over_replicas_and_separate_connections(driver, stand_in):
    servers = [stand_in() for _ in range(3)]
    driver.connect(*(server.address for server in servers), connections=3)
    reach(driver, *servers, connections=3)
    for server in servers:
        server.calls.clear()
    for _ in range(45):
        driver.call(**PREDICT)
    assert [(len(server.calls), len({call.peer for call in server.calls})) for server in servers] == [(15, 3)] * 3


def test_a_dead_replica_is_passed_over_and_used_again_when_it_returns(driver, stand_in, closed_port):
    steady, restarted = stand_in(), stand_in()
    driver.connect(closed_port, restarted.address, steady.address)
    reach(driver, steady, restarted)
    restarted.stop()
    assert [answer.get("text") for answer in driver.together(20, **PREDICT)] == [None] * 20
    reach(driver, stand_in(restarted.address))


def test_no_replica_at_all(driver, closed_port):
    driver.connect(closed_port, max_attempts=2)
    answer = driver.call(**PREDICT)
    assert answer["error"] == "unavailable"
    assert closed_port in answer["text"]
    assert driver.call(op="ready") == {"ready": False}


def test_a_retry_goes_to_a_replica_that_has_not_refused(driver, stand_in):
    servers = [stand_in() for _ in range(3)]
    servers[1].version = 5
    driver.connect(*(server.address for server in servers), max_attempts=3, connections=1)
    reach(driver, *servers)
    assert [answer.get("version") for answer in driver.together(30, **PREDICT, min_version=5)] == [5] * 30


def test_later_calls_pass_over_a_replica_that_has_refused(driver, stand_in):
    behind, ahead = stand_in(), stand_in()
    ahead.version = 5
    driver.connect(behind.address, ahead.address, connections=1)
    reach(driver, behind, ahead)
    behind.calls.clear()
    began = time.monotonic()
    assert [driver.call(**PREDICT, min_version=5).get("version") for _ in range(30)] == [5] * 30
    assert len(behind.calls) <= 1 + (time.monotonic() - began) / PASSED_OVER_S


def test_a_monotonic_client_carries_each_models_highest_version(driver, stand_in):
    server = stand_in()
    server.version = 5
    driver.connect(server.address, monotonic=True, max_attempts=1)
    for changes in ({}, {}, {"version": 3}, {"min_version": 2}, {"min_version": 6}, {"model": "other"}):
        driver.call(**{**PREDICT, **changes})
    assert [call.parameters.get("min_version") for call in server.calls] == [None, 5, None, 5, 6, None]
    server.version = 4
    assert driver.call(**PREDICT)["error"] == "unavailable"


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_a_target_may_be_a_name_or_an_ipv6_address(driver, stand_in, host):
    try:
        server = stand_in(f"{host}:0")
    except RuntimeError:
        pytest.skip(f"this machine cannot listen on {host}")
    driver.connect(server.address)
    assert driver.call(**PREDICT)["version"] == 1


def test_each_address_of_a_name_is_a_replica_and_changes_are_followed(driver, stand_in, tmp_path):
    if driver.sdk not in ("go", "java"):
        pytest.skip("the Python client's first call goes through gRPC's resolver, which does not know this name")

    def point_at(*addresses):
        (tmp_path / "next").write_text(json.dumps({"replicas.invalid": addresses}))
        (tmp_path / "next").replace(tmp_path / "hosts")

    first = stand_in()
    second, third = (stand_in(f"127.0.0.{number}:{first.port}") for number in (2, 3))
    point_at()
    driver.connect(f"replicas.invalid:{first.port}", hosts_file=tmp_path / "hosts", max_attempts=2)
    assert driver.call(**PREDICT)["error"] == "unavailable"

    point_at("127.0.0.1", "127.0.0.2")
    until(lambda: "error" not in driver.call(**PREDICT))
    reach(driver, first, second)

    point_at("127.0.0.2", "127.0.0.3")
    first.failures = ["UNAVAILABLE"]  # a failure brings the next lookup forward
    reach(driver, third)
    first.calls.clear()
    assert [answer.get("text") for answer in driver.together(10, **PREDICT)] == [None] * 10
    assert first.calls == []


def test_a_stalled_replica_behind_a_name_is_avoided(driver, stand_in, tmp_path):
    healthy = stand_in()
    stalled = stand_in(f"127.0.0.2:{healthy.port}")
    (tmp_path / "hosts").write_text(json.dumps({"localhost": ["127.0.0.1", "127.0.0.2", "127.0.0.3"]}))
    driver.connect(f"localhost:{healthy.port}", hosts_file=tmp_path / "hosts", max_attempts=1)
    reach(driver, healthy, stalled)  # and nothing listens at the third address
    stalled.silent = True
    until(lambda: driver.call(**PREDICT, timeout_s=0.2).get("error") == "deadline" and stalled.calls[-1].left_s < 1)
    stalled.calls.clear()
    began = time.monotonic()
    for _ in range(20):
        driver.call(**PREDICT, timeout_s=0.2)
    assert len(stalled.calls) <= 1 + (time.monotonic() - began) / (PASSED_OVER_S + 0.2)
