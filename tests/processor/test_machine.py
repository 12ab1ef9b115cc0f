"""Any run of publishing, rollback, compaction and restarts agrees with a plain dictionary, while callers read."""

import itertools
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from freshrank import Publisher
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store
from tests.processor.serving import compact, craft, gain, roll_back, row_delta, rows, traffic
from tests.support.models import echo, save, with_weights

KEYS = [number * 10**15 - 5 for number in range(24)]
keys, values = st.sampled_from(KEYS), st.integers(1, 999)
tables = st.dictionaries(keys, values, min_size=1, max_size=8)


class Machine(RuleBasedStateMachine):
    def __init__(self, serving, root):
        super().__init__()
        self.serving, self.root, self.folder = serving, root, root / "m"
        self.publisher, self.stack = Publisher(self.folder, keep_versions=None), ExitStack()
        self.truth = {}  # for each good version, its table and its gain
        self.served, self.answers = None, []

    @property
    def newest(self):
        return max(self.truth)

    @initialize(table=tables, retained=st.integers(1, 3))
    def begin(self, table, retained):
        self.publish(table, 1, full=True)
        self.restart(retained)

    @rule(table=tables, dense=values, full=st.booleans())
    def publish(self, table, dense, full):
        model = with_weights(echo(len(table)), table=rows(table)["table"][1], **gain(dense))
        path = save(model, self.root / "model.onnx")
        self.truth[self.publisher.publish(path, keys={"id": list(table)}, full=full)] = table, dense

    @rule(changes=st.lists(st.tuples(tables, st.none() | values), min_size=1, max_size=4))
    def update(self, changes):
        for change, new_dense in changes:
            table, dense = self.truth[self.newest]
            version = self.publisher.update(rows(change), weights=new_dense and gain(new_dense))
            self.truth[version] = table | change, new_dense or dense

    @rule(removed=st.sets(keys, min_size=1), added=st.dictionaries(keys, values, max_size=3))
    def remove(self, removed, added):
        table, dense = self.truth[self.newest]
        added = {key: value for key, value in added.items() if key not in removed}
        version = self.publisher.update(rows(added) if added else None, removed={"id": list(removed)})
        self.truth[version] = {key: value for key, value in table.items() if key not in removed} | added, dense

    @rule(back=st.integers(0, 8))
    def roll_back(self, back):
        kept = sorted(self.truth.keys() & set(self.listing().versions))
        target = kept[max(0, len(kept) - 1 - back)]
        self.truth[roll_back(self.folder, target)] = self.truth[target]
        self.publisher.resume()

    @rule()
    def publish_a_broken_delta(self):
        craft(self.folder, self.listing().highest + 1, self.newest, row_delta([0], [[np.nan] * 4]))
        self.publisher.resume(self.newest)

    @rule(keep=st.integers(1, 5), newest=st.booleans())
    def compact(self, keep, newest):
        compact(self.folder, keep, newest)

    @rule(retained=st.integers(1, 3))
    def restart(self, retained):
        self.stop()
        self.served = served = self.stack.enter_context(
            self.serving(self.folder, "unknown_ids=zeros", f"retained_versions={retained}")
        )
        assert served.status().version == self.newest
        self.answers = self.stack.enter_context(traffic(*[lambda: served.look_up(*KEYS)] * 2))

    @rule()
    def catch_up(self):
        self.served.reach(self.newest)
        assert self.served.look_up(*KEYS).version == self.newest
        for version in self.served.status().retained:
            self.check(self.served.look_up(*KEYS, version=version))

    @invariant()
    def every_answer_is_its_own_version_whole(self):
        while self.answers:
            self.check(self.answers.pop())

    def check(self, answer):
        table, dense = self.truth[answer.version]
        assert answer["rows"].tolist() == [[table.get(key, 0)] * 4 for key in KEYS]
        assert (answer["dense"] == dense).all()

    def listing(self):
        return ModelFolder(open_store(self.folder)).list()

    def stop(self):
        with self.stack:
            if self.served:
                self.catch_up()
                assert not self.truth.keys() & {refusal.version for refusal in self.served.status().refusals}
        self.every_answer_is_its_own_version_whole()

    def teardown(self):
        self.stop()
        shutil.rmtree(self.root, ignore_errors=True)


@pytest.mark.parametrize("examples", [15, pytest.param(100, marks=[pytest.mark.full, pytest.mark.timeout(1200)])])
def test_the_server_agrees_with_a_dictionary(serving, tmp_path, examples):
    runs = itertools.count()
    run_state_machine_as_test(
        lambda: Machine(serving, tmp_path / str(next(runs))),
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            derandomize=True,
            database=None,
            deadline=None,
            phases=["generate"],
            suppress_health_check=list(HealthCheck),
        ),
    )
