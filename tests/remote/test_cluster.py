"""A cluster of three shards and two replicas under load, with deltas and `freshrank sync`. Every answer is checked."""

import threading
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from benchmarks.valkey_server import cluster
from freshrank import Publisher
from freshrank_client import Client, UnavailableError
from tests.processor.serving import traffic
from tests.remote.stores import remote, value_keys
from tests.remote.test_command import following
from tests.support.calls import until
from tests.support.models import echo

ROWS = 30_000


@pytest.mark.full
@pytest.mark.parametrize("standbys", [True, False], ids=["a standby takes over", "it comes back empty"])
def test_a_shard_is_killed_under_load(program, tmp_path, folder, export, start, standbys):
    truth, random, outcomes = {1: np.arange(ROWS, dtype=np.float32) * 4}, np.random.default_rng(0), Counter()

    def publish():
        ids, version = random.choice(ROWS, 300, replace=False), publisher.version + 1
        truth[version] = truth[version - 1].copy()
        truth[version][ids] = -version
        publisher.update({"table": (ids, np.full((300, 4), -version, np.float32))})
        threading.Event().wait(0.05)

    def caller(server, seed):
        client, draws = stack.enter_context(Client(server.grpc, retries=0)), np.random.default_rng(seed)

        def ask():
            ids = draws.integers(ROWS, size=50)
            try:
                answer = client.predict("m", {"id": ids})
            except UnavailableError:
                outcomes["unavailable"] += 1
            else:
                np.testing.assert_array_equal(answer["rows"][:, 0], truth[answer.version][ids])
                outcomes[server.grpc] += 1

        return ask

    def all_goes_on():
        before, base = outcomes.copy(), publisher.version
        until(lambda: all(outcomes[server.grpc] > before[server.grpc] + 100 for server in servers), 120)
        until(lambda: all(server.status()[0].remote[0].base > base for server in servers), 120)

    with ExitStack() as stack:
        nodes = stack.enter_context(cluster(program, tmp_path / "cluster", standbys=standbys))
        publisher = stack.enter_context(Publisher(folder, keep_versions=8, compaction_guards=False))
        publisher.publish(export(echo(ROWS)))
        assert stack.enter_context(following(folder, nodes[0].url)).stdout.readline()
        assert all(abs(len(value_keys(node.client)) - ROWS / 3) < 10 for node in nodes[:3])
        settings = remote(nodes[0], "hot_rows_bytes=100kB")
        servers = [stack.enter_context(start(folder, overrides=settings)) for _ in range(2)]
        with traffic(publish, *map(caller, servers, range(2))):
            all_goes_on()
            nodes[0].kill()  # the one whose address everybody was given
            until(lambda: outcomes["unavailable"])
            if not standbys:
                nodes[0].start()
            all_goes_on()
        for server in servers:
            until(lambda: server.status()[0].version == publisher.version)  # noqa: B023
            with Client(server.grpc) as client:
                answer = client.predict("m", {"id": np.arange(ROWS)})
            np.testing.assert_array_equal(answer["rows"][:, 0], truth[publisher.version])
            assert not server.status()[0].refusals
