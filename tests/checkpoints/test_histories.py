"""Any order of updates, removals, exports, rollbacks, compactions and restarts agrees with a plain dictionary."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from freshrank import Publisher
from freshrank.checkpoints.publishing.writer import Writer
from tests.checkpoints.models import compact, opened, ranker, ranker_weights, state

KEYS = st.sampled_from("abcdefgh")
VALUES = st.dictionaries(KEYS, st.integers(1, 99), max_size=4)


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = tempfile.TemporaryDirectory()
        self.folder = Path(self.home.name) / "ctr"
        self.publisher = Publisher(self.folder)
        self.versions = {}  # for each, every key's value in `item` and in `item_bias`
        self.export({"a": 1})

    def teardown(self):
        self.publisher.close()
        self.home.cleanup()

    @rule(items=VALUES, biases=VALUES, removed=st.sets(KEYS, max_size=3))
    def update(self, items, biases, removed):
        now = {key: value for key, value in self.versions[self.publisher.version].items() if key not in removed}
        for key in (*items, *biases):
            item, bias = now.get(key, (0, 0))
            now[key] = items.get(key, item), biases.get(key, bias)
        rows = {
            "item": (list(items), [[value] * 4 for value in items.values()]),
            "item_bias": (list(biases), list(biases.values())),
        }
        self.versions[self.publisher.update(rows, removed={"item_id": removed})] = now

    @rule(values=VALUES.filter(bool))
    def export(self, values):
        weights = ranker_weights(items=5)
        for row, value in enumerate(values.values(), 1):
            weights["item"][row], weights["item_bias"][row] = value, -value
        path, spare = ranker(self.folder.with_name("m.onnx"), weights), range(len(values) + 1, 5)
        version = self.publisher.publish(path, keys={"item_id": [None, *values]}, spare_rows={"item_id": spare})
        self.versions[version] = {key: (value, -value) for key, value in values.items()}

    @rule(data=st.data())
    def roll_back(self, data):
        target = data.draw(st.sampled_from(opened(self.folder).list().versions))
        version = Writer(self.folder, None).rollback(target)
        self.versions[version] = self.versions[target]
        assert self.publisher.resume() == version

    @rule(keep=st.integers(1, 4), newest=st.booleans())
    def compaction(self, keep, newest):
        last = opened(self.folder).list().versions[-keep:]
        compact(opened(self.folder), keep, newest=newest)
        left = opened(self.folder).list().versions
        assert left[-len(last) :] == last
        for version in left:
            self.check(version)

    @rule()
    def restart(self):
        self.publisher = Publisher(self.folder)

    @invariant()
    def the_newest_version_is_right(self):
        self.check(self.publisher.version)

    def check(self, version):
        weights, keys = state(self.folder, version)
        found = {key: (weights["item"][row, 0], weights["item_bias"][row, 0]) for key, row in keys["item_id"].items()}
        assert found == self.versions[version]
        assert 0 not in keys["item_id"].values()


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=20, stateful_step_count=20, derandomize=True, database=None, deadline=None
)
