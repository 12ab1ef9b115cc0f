"""Publishers, sync, two replicas and a store that fails, in any order. An answer is its version's, or an error."""

import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from freshrank import Publisher
from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store
from freshrank.config.server import ServerSettings
from freshrank.processor.following import follower
from freshrank.processor.loading.builder import Builder
from freshrank.processor.model import Model
from freshrank.remote import sync, writing
from freshrank.remote.namespace import Namespace
from freshrank.remote.valkey import Valkey
from session_group.errors import RemoteError
from session_group.planning.planner import make_plan
from tests.processor.serving import compact, roll_back
from tests.remote.stores import value_keys
from tests.support.calls import call
from tests.support.models import Net, save

ROWS, KEYS = 12, 10
PARTITIONS = ("0000", "0001", "0002")
rows_and_keys = st.sets(st.integers(0, KEYS - 1), max_size=3)


def echo(value):
    """`rows` and `keyed` show two tables. `check` is NaN, which the guards refuse, once `gain` is negative."""
    net = Net()
    rows = net.Gather(net.constant(np.full((ROWS, 2), value), np.float32, "plain"), net.input("id", np.int64, "batch"))
    keyed = net.Gather(net.constant(np.full((4, 2), -value), np.float32, "by_key"), net.input("key", np.int64, "batch"))
    check = net.Mul(rows, net.Sqrt(net.constant(np.ones(2), np.float32, "gain")))
    return net.model(rows=rows, keyed=keyed, check=check)


class Killed(BaseException):
    pass


class Planner:
    """Plans in this process, and once, since the plan holds no weights."""

    known = None

    def plan(self, export, _, brief):
        Planner.known = Planner.known or make_plan(export, brief)
        return Planner.known


class Replica:
    def __init__(self, folder, url):
        tiers = {"table_tiers": "remote", "remote_store": url, "hot_rows_bytes": 512, "unknown_ids": {"key": "zeros"}}
        builder = Builder(Planner(), tiers | {"sessions": 1}, ServerSettings(device="cpu", gateways=0))
        self.model, self.stalled = Model("m"), False
        self.follower = follower.Follower(self.model, ModelFolder(open_store(folder)), builder, threading.Event())

    def poll(self):
        with suppress(RemoteError):
            self.follower.poll()
        self.renew()

    def renew(self):
        """As its thread would, were it not turned off so that every run is the same."""
        if remote := self.follower._lineage and self.follower._lineage._remote:
            remote.renew_leases()

    def close(self):
        self.model.close()
        self.follower.close()


class Fleet(RuleBasedStateMachine):
    server = None
    answers = errors = 0

    def __init__(self):
        super().__init__()
        self.client, self.home = self.server.client, Path(tempfile.mkdtemp())
        self.client.flushall()
        self.folder, self.truth, self.backups = self.home / "m", {}, {}
        self.publisher, self.valkey = Publisher(self.folder, keep_versions=None), Valkey(self.server.url, 10)
        self.publish_full()
        self.sync(0, None)
        self.replicas = [Replica(self.folder, self.server.url) for _ in range(2)]
        self.poll(0)
        self.poll(1)

    def teardown(self):
        """Once nothing goes wrong any more, every replica serves the newest version, from one namespace."""
        try:
            if not self.truth[self.newest][2]:
                self.publish_full()
            for _ in range(4):
                for replica in self.replicas:
                    replica.stalled = False
                    replica.poll()
                    with suppress(RemoteError):
                        self.ask(replica, replica.model.newest_version, range(KEYS))
                    replica.renew()
                self.sync(0, None)
            for replica in self.replicas:
                replica.poll()
                assert replica.model.newest_version == self.newest, replica.model.status()
                self.ask(replica, self.newest, range(KEYS))
        finally:
            for replica in self.replicas:
                replica.close()
            self.valkey.close()
            shutil.rmtree(self.home)

    @property
    def newest(self):
        return max(self.truth)

    def ask(self, replica, version, ids):
        if version is None:
            return
        ids = np.array(list(ids))
        answer = call(replica.model.submit, {"id": ids, "key": ids}, version=version)
        rows, keys, _ = self.truth[version]
        assert answer["rows"][:, 0].tolist() == [rows[n] for n in ids]
        assert answer["keyed"][:, 0].tolist() == [keys.get(n, 0) for n in ids]
        assert not np.isnan(answer["check"]).any()

    @rule()
    def publish_full(self):
        value = len(self.truth) + 1
        path = save(echo(value), self.home / "model.onnx")
        version = self.publisher.publish(path, keys={"key": range(4)}, full=True)
        self.truth[version] = [value] * ROWS, dict.fromkeys(range(4), -value), True

    @rule(changes=st.lists(st.tuples(rows_and_keys, rows_and_keys, rows_and_keys), min_size=1, max_size=3))
    def publish(self, changes):
        for ids, added, removed in changes:
            value, (rows, keys, sound) = self.newest + 1, self.truth[self.publisher.version]
            ids, added = sorted(ids | {value % KEYS}), sorted(added - removed)
            given = {"plain": (ids, np.full((len(ids), 2), value)), "by_key": (added, np.full((len(added), 2), -value))}
            version = self.publisher.update(given, removed={"key": sorted(removed)})
            keys = {key: old for key, old in keys.items() if key not in removed} | dict.fromkeys(added, -value)
            self.truth[version] = [value if n in ids else old for n, old in enumerate(rows)], keys, sound

    @rule(changes=st.lists(st.tuples(rows_and_keys, rows_and_keys, rows_and_keys), min_size=1, max_size=2))
    def publish_and_follow(self, changes):
        self.publish(changes)
        self.poll(0)
        self.poll(1)
        self.sync(0, None)

    @rule()
    def publish_one_that_is_refused(self):
        rows, keys, _ = self.truth[self.publisher.version]
        self.truth[self.publisher.update(weights={"gain": np.full(2, -1, np.float32)})] = rows, keys, False

    @rule(back=st.integers(1, 6))
    def roll_back(self, back):
        with suppress(CheckpointError):
            target = max(1, self.newest - back)
            self.truth[roll_back(self.folder, target)] = self.truth[target]
            self.publisher.resume()

    @rule(lag=st.integers(0, 2), killed_after=st.none() | st.integers(0, 4))
    def sync(self, lag, killed_after):
        run, writes = Namespace._run, iter(range(10**6))

        def run_until_killed(namespace, commands):
            if next(writes) == killed_after:
                run(namespace, commands[: len(commands) // 2])
                raise Killed
            run(namespace, commands)

        with pytest.MonkeyPatch.context() as patch, suppress(Killed, RemoteError):
            patch.setattr(Namespace, "_run", run_until_killed)
            sync.Sync(ModelFolder(open_store(self.folder)), self.valkey, lag).run()

    @rule()
    def compact(self):
        compact(self.folder, 2)

    @rule(which=st.integers(0, 1))
    def poll(self, which):
        if not self.replicas[which].stalled:
            self.replicas[which].poll()

    @rule(which=st.integers(0, 1))
    def stall_or_resume(self, which):
        self.replicas[which].stalled ^= True
        for key in self.client.keys("*leases:*"):
            self.client.delete(key)
        for replica in self.replicas:
            if not replica.stalled:
                replica.renew()

    @rule(which=st.integers(0, 1))
    def restart(self, which):
        self.replicas[which].close()
        self.replicas[which] = Replica(self.folder, self.server.url)
        self.poll(which)

    @rule(choice=st.integers(0, 1000), marker=st.booleans())
    def evict(self, choice, marker):
        if keys := sorted(self.client.keys("*}base")) if marker else value_keys(self.client):
            self.client.delete(keys[choice % len(keys)])

    @rule()
    def flush(self):
        self.client.flushall()

    @rule(tag=st.sampled_from(PARTITIONS))
    def replicate(self, tag):
        keys = [key for key in self.client.keys(f"*{{{tag}}}*") if not key.endswith((b"leases", b"lost"))]
        self.backups[tag] = {key: value for key, value in zip(keys, self.client.mget(keys), strict=True) if value}

    @precondition(lambda self: any(self.backups.values()))
    @rule(choice=st.integers(0, 2))
    def fail_over(self, choice):
        tags = sorted(tag for tag, backup in self.backups.items() if backup)
        tag = tags[choice % len(tags)]
        self.client.delete("none", *self.client.keys(f"*{{{tag}}}*"))
        self.client.mset(self.backups[tag])

    @invariant()
    def every_answer_is_right(self):
        for replica in self.replicas:
            for version in replica.model.retained:
                for start in range(0, KEYS, 2):
                    try:
                        self.ask(replica, version, [start, start + 1])
                        Fleet.answers += 1
                    except RemoteError:
                        Fleet.errors += 1


@pytest.mark.parametrize("examples", [6, pytest.param(300, marks=[pytest.mark.full, pytest.mark.timeout(1200)])])
def test_an_answer_is_right_or_an_error_and_all_recovers(valkey, monkeypatch, examples):
    monkeypatch.setattr(sync, "choose_partitions", lambda _: PARTITIONS)
    monkeypatch.setattr(writing, "_LEAST_BUCKETS", 3)
    monkeypatch.setattr(writing, "_CROWDED_KEYS", 4)
    monkeypatch.setattr(follower, "FIRST_RETRY_S", 0)
    monkeypatch.setattr("freshrank.remote.leases._GRACE_S", 0)
    monkeypatch.setattr("freshrank.remote.replica.Replica._keep_leases", lambda _: None)
    monkeypatch.setattr("freshrank.processor.following.lineage.return_free_memory", lambda: None)
    Fleet.server, Fleet.answers, Fleet.errors = valkey, 0, 0
    limits = {"max_examples": examples, "stateful_step_count": 30, "deadline": None, "phases": [Phase.generate]}
    quiet = {"derandomize": True, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Fleet, settings=settings(**limits, **quiet))
    assert Fleet.answers > Fleet.errors > 0
