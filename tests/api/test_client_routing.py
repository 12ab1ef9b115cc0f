"""Retries, balancing and deadlines, against replicas that fail on cue."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import freshrank_client as fc
from freshrank_client import _calls, _pool
from freshrank_client._targets import parse_targets
from tests.api.client_peers import Replica, connector, name_server
from tests.support.calls import until

INPUTS = {"x": [1]}


@pytest.fixture(params=["blocking", "asyncio", "streams"])
def kind(request):
    return request.param


@pytest.fixture
def connect(kind):
    with connector(kind) as connect:
        yield connect


@pytest.fixture
def replicas():
    with ExitStack() as stack:
        yield [stack.enter_context(Replica()) for _ in range(3)]


@pytest.fixture
def replica(replicas):
    return replicas[0]


def warm(client, replica):
    """After its first answer a connection uses its streams, if it has any."""
    client.predict("m", INPUTS)
    replica.requests.clear()
    return client


def test_only_unavailable_is_retried_and_only_so_often(connect, replica, kind):
    client = warm(connect(replica.address, retries=2, connections=1), replica)
    replica.script += ["UNAVAILABLE"] * 2
    assert (client.predict("m", INPUTS).version, len(replica.requests)) == (1, 3)
    for status, error, tries in [
        ("UNAVAILABLE", fc.UnavailableError, 3),
        ("INVALID_ARGUMENT", fc.InvalidRequestError, 1),
        ("NOT_FOUND", fc.NotFoundError, 1),
        ("RESOURCE_EXHAUSTED", fc.TooLargeError, 1),
        ("DEADLINE_EXCEEDED", fc.DeadlineExceededError, 1),
        ("UNAUTHENTICATED", fc.AuthenticationError, 1),
        ("INTERNAL", fc.ServerError, 1),
    ]:
        replica.requests.clear()
        replica.script.clear()
        replica.script += [status] * 5
        with pytest.raises(error, match="as told"):
            client.predict("m", INPUTS)
        assert len(replica.requests) == tries
    assert replica.streamed == 12 * (kind == "streams")


def test_a_deadline_ends_its_own_call_and_its_retries(connect, replica, monkeypatch):
    client = warm(connect(replica.address, retries=100, connections=1), replica)
    replica.script += ["silent"]
    with pytest.raises(fc.DeadlineExceededError):
        client.predict("m", INPUTS, timeout_s=0.3)
    until(lambda: not replica.script)
    assert client.predict("m", INPUTS, timeout_s=float("inf")).version == 1
    monkeypatch.setattr(_calls, "backoff_s", lambda retry: 600)
    replica.script += ["UNAVAILABLE"]
    with pytest.raises(fc.UnavailableError):
        client.predict("m", INPUTS)


def test_pauses_grow_to_a_bound_and_differ():
    for retry, longest in [(0, 0.025), (2, 0.1), (99, 1)]:
        pauses = {_calls.backoff_s(retry) for _ in range(50)}
        assert len(pauses) > 40
        assert longest / 2 <= min(pauses) < max(pauses) <= longest


def test_calls_are_spread_over_connections_and_go_round_a_lost_replica(connect, replicas):
    client = connect([one.address for one in replicas])
    for _ in range(30):
        client.predict("m", INPUTS)
    assert [(len(one.requests), len(one.peers)) for one in replicas] == [(10, 2)] * 3
    replicas[0].__exit__()
    assert [client.predict("m", INPUTS).version for _ in range(30)] == [1] * 30


def test_a_connection_that_is_stuck_gets_no_more_calls_and_closing_ends_its_call(connect, replicas):
    stuck, free = replicas[:2]
    stuck.script += ["silent"]
    client = connect([stuck.address, free.address], connections=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: [client.predict("m", INPUTS) for _ in range(2)])
        until(lambda: stuck.requests)
        for _ in range(10):
            client.predict("m", INPUTS)
        assert len(stuck.requests) == 1
        client.close()
        assert isinstance(waiting.exception(60), fc.ClientError)
    with pytest.raises(fc.ClientError, match="closed"):
        client.predict("m", INPUTS)


def test_a_monotonic_client_never_goes_back_and_a_plain_one_may(connect, replicas):
    replicas[1].version, replicas[2].version = 2, 3
    addresses = [one.address for one in replicas]
    plain, monotonic = connect(addresses), connect(addresses, monotonic=True)
    assert {plain.predict("m", INPUTS).version for _ in range(6)} == {1, 2, 3}
    assert {plain.predict("m", INPUTS, min_version=3).version for _ in range(6)} == {3}
    versions = [monotonic.predict("m", INPUTS).version for _ in range(12)]
    assert (versions, versions[-1]) == (sorted(versions), 3)
    monotonic.predict("another", INPUTS, priority=1)
    monotonic.predict("m", INPUTS, version=1)
    sent = [one for replica in replicas for one in replica.requests if one.model_name != "m" or one.model_version]
    assert ["min_version" in one.parameters for one in sent] == [False, False]
    assert [one.parameters["priority"].int64_param for one in sent if not one.model_version] == [1]


def test_a_name_reaches_all_its_addresses_and_later_ones(connect, monkeypatch):
    monkeypatch.setattr(_pool, "RENEW_AFTER_S", 0.2)
    hosts = ["127.0.0.1", "127.0.0.2"]
    with ExitStack() as stack:
        first = stack.enter_context(Replica())
        second, third = (stack.enter_context(Replica(f"127.0.0.{last}", first.port)) for last in (2, 3))
        port = stack.enter_context(name_server(hosts))
        with monkeypatch.context() as patch:
            patch.setenv("no_grpc_proxy", "replicas.test")
            client = connect(f"dns://127.0.0.1:{port}/replicas.test:{first.port}", connections=1)
            until(lambda: client.predict("m", INPUTS).version and first.requests and second.requests)
            assert not third.requests
            hosts.append("127.0.0.3")
            until(lambda: client.predict("m", INPUTS).version and third.requests)


@pytest.mark.parametrize("form", ["dns://127.0.0.1:{dns}/replicas.test:{0}", "ipv4:127.0.0.1:{0},127.0.0.2:{0}"])
def test_a_replica_that_stalls_behind_one_target_is_avoided(connect, monkeypatch, form):
    monkeypatch.setattr(_pool, "SHUN_S", 600)
    monkeypatch.setenv("no_grpc_proxy", "replicas.test")
    hosts = ["127.0.0.1", "127.0.0.2"]
    with Replica() as healthy, Replica(hosts[1], healthy.port) as stalled, name_server(hosts) as dns:
        client = connect(form.format(healthy.port, dns=dns), connections=1)
        pool = getattr(client, "_client", client)._pool
        until(lambda: client.predict("m", INPUTS).version and pool.replicas == 2)
        until(lambda: client.predict("m", INPUTS).version and not pool.next_cost({"ipv4:" + healthy.address}).tried)
        until(lambda: client.predict("m", INPUTS).version and not pool.next_cost({"ipv4:" + stalled.address}).tried)
        stalled.script += ["silent"] * 20
        with pytest.raises(fc.DeadlineExceededError):
            for _ in range(4):
                client.predict("m", INPUTS, timeout_s=0.3)
        assert [client.predict("m", INPUTS, timeout_s=10).version for _ in range(20)] == [1] * 20


def test_the_server_may_forbid_a_retry(connect, replica):
    client = warm(connect(replica.address, connections=1), replica)
    replica.script, replica.pushback_ms = deque(["UNAVAILABLE"]), -1
    with pytest.raises(fc.UnavailableError):
        client.predict("m", INPUTS)


@pytest.mark.parametrize("streams", [0, 1])
def test_a_cancelled_task_frees_its_connection(replica, streams):
    async def main():
        async with fc.AsyncClient(replica.address, connections=1, streams=streams) as client:
            await client.predict("m", INPUTS)
            replica.script += ["silent"]
            task = asyncio.create_task(client.predict("m", INPUTS, timeout_s=600))
            await asyncio.to_thread(until, lambda: not replica.script)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert [one.busy for one in client._pool._connections] == [0]
            assert (await client.predict("m", INPUTS)).version == 1

    asyncio.run(main())
    if streams:
        assert 0 < replica.requests[1].parameters["timeout"].int64_param <= 600e6 * 33 / 32


def test_addresses_are_taken_as_people_write_them():
    assert parse_targets(" grpc://a:1/, B ;[::1]:3,a:1") == (["a:1", "B:8001", "[::1]:3"], False)
    assert parse_targets(["HTTPS://a:1", "dns:///b:2", "dns:53"]) == (["a:1", "dns:///b:2", "dns:53"], True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": []}, "addresses"),
        ({"target": "127.0.0.1:99999"}, "host:port"),
        ({"target": "http://127.0.0.1:1/v2/models"}, "host:port"),
        ({"retries": -1}, "retries"),
        ({"connections": 0}, "connections"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"streams": 1}, "AsyncClient"),
        ({"token": "two\nlines"}, "token"),
        ({"token": ""}, "token"),
        ({"tls": "ca.pem"}, "Tls"),
        ({"tls": fc.Tls(ca="absent.pem")}, "absent.pem"),
        ({"tls": fc.Tls(ca=b"0\x82")}, "PEM"),
        ({"tls": fc.Tls(cert="cert.pem")}, "both"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, cause):
    with pytest.raises(fc.ConfigurationError, match=cause):
        fc.Client(**{"target": "127.0.0.1:1"} | options)
