"""Three replicas follow one S3 repository through deltas and a rolling restart, behind every client at once."""

import http.client
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from freshrank import Publisher
from tests.clients import vectors
from tests.clients.drivers import drive
from tests.support.calls import until
from tests.support.models import save
from tests.support.s3 import free_ports

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

SDKS = ["python", "asyncio", "go", "java"]
USER, ITEMS = 2, np.arange(len(vectors.RANKER["items"]))
RANK = {
    "op": "rank",
    "model": "ranker",
    "user": {"user_id": np.array([USER])},
    "candidates": {"item_id": ITEMS},
    "top_k": len(ITEMS),
}
IN_FLIGHT = 3
MAX_DELTAS = 2000


class Trainer:
    """Publishes deltas, and keeps the scores that each version must give."""

    def __init__(self, url, export):
        self._publisher, self._random = Publisher(url), np.random.default_rng(0)
        self._items = np.array(vectors.RANKER["items"], np.float32)
        self.scores = {}
        self._record(self._publisher.publish(export))

    def step(self):
        # Only two rows change, so a replica that missed a delta stays wrong. Quarters keep every sum exact.
        ids = self._random.choice(ITEMS, 2, replace=False)
        self._items[ids] = self._random.integers(-40, 40, (2, 2)) / 4
        self._record(self._publisher.update(rows={"items": (ids, self._items[ids])}))

    def run(self, stop):
        with self._publisher:
            while not stop.wait(0.25) and self.version < MAX_DELTAS:
                self.step()

    def _record(self, version):
        self.scores[version] = self._items @ np.array(vectors.RANKER["users"][USER], np.float32)
        self.version = version


def keep_ranking(driver, rounds, stop):
    while not stop.wait(0.02):
        rounds.append(driver.together(IN_FLIGHT, **RANK))


def answered(server):
    with closing(http.client.HTTPConnection(server.admin, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == "freshrank_requests_total" and "ok" in s.labels.values())


def assert_right(answer, trainer):
    assert "error" not in answer, answer
    wanted, scores = trainer.scores[answer["version"]], answer["outputs"]["score"].tolist()
    assert sorted(answer["positions"]) == ITEMS.tolist()
    assert scores == wanted[answer["positions"]].tolist() == sorted(wanted.tolist(), reverse=True)


def assert_quiet(replica):
    _, found, rest = replica.log().partition("Traceback")
    assert not found, rest[:4000]


def test_no_request_fails_or_goes_back_in_time(driver_command, start, s3_url, tmp_path):
    commands = {sdk: driver_command(sdk) for sdk in SDKS}
    trainer = Trainer(f"{s3_url}/ranker", save(vectors.ranker(), tmp_path / "ranker.onnx"))
    ports, rounds, stop = free_ports(3), {sdk: [] for sdk in SDKS}, threading.Event()

    with ExitStack() as stack:

        def start_replica(port):
            return stack.enter_context(start(s3_url, f"--grpc-port={port}"))

        def let_versions_pass(replica):
            """Until the replica takes its share of calls again, and every client has moved on."""
            goal = trainer.version + 8
            until(lambda: answered(replica) >= 100, 120)
            until(lambda: all(seen and seen[-1][0].get("version", goal) >= goal for seen in rounds.values()), 120)

        replicas = [start_replica(port) for port in ports]
        drivers = [stack.enter_context(drive(sdk, command)) for sdk, command in commands.items()]
        for driver in drivers:
            driver.connect(*(replica.grpc for replica in replicas), monotonic=True)
        with ThreadPoolExecutor(1 + len(drivers)) as threads:
            work = [threads.submit(keep_ranking, driver, rounds[driver.sdk], stop) for driver in drivers]
            work.append(threads.submit(trainer.run, stop))
            try:
                let_versions_pass(replicas[0])
                for place, port in enumerate(ports):
                    replicas[place].process.send_signal(signal.SIGTERM)
                    assert replicas[place].process.wait(60) == 0, replicas[place].log()
                    assert_quiet(replicas[place])
                    replicas[place] = start_replica(port)
                    let_versions_pass(replicas[place])
            finally:
                stop.set()
                for future in work:
                    future.result()

        for replica in replicas:
            assert_quiet(replica)
            for driver in drivers:
                driver.connect(replica.grpc)
                assert driver.call(op="wait", model="ranker", version=trainer.version) == {"version": trainer.version}
                assert_right(driver.call(**RANK, version=trainer.version), trainer)

    failures = [(sdk, a["text"]) for sdk, seen in rounds.items() for answers in seen for a in answers if "error" in a]
    assert failures == []
    for sdk, seen in rounds.items():
        highest = 0
        for answers in seen:
            for answer in answers:
                assert_right(answer, trainer)
            # Calls in flight together have no order, so each round is held to those that ended before it began.
            assert min(answer["version"] for answer in answers) >= highest, sdk
            highest = max(answer["version"] for answer in answers)
        versions = {answer["version"] for answers in seen for answer in answers}
        assert len(versions) > len(replicas)
        print(f"{sdk}: {IN_FLIGHT * len(seen)} calls answered by {len(versions)} of {trainer.version} versions")
