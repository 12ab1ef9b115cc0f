"""Small recommenders with a catalogue, served in this process, beside plain ONNX Runtime on the same state."""

import numpy as np

from freshrank.processor.model import Model
from freshrank.processor.versions import Retained, Versions
from freshrank.service.top_k import TopK
from session_group.backends.select import open_backend
from session_group.delta import Delta, Keys, Rows, Vocabulary
from session_group.features.schema import Column, FeatureSchema
from session_group.features.sets import FeatureSet, FeatureSets
from session_group.graph.export import read_export
from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from session_group.plan import Brief
from session_group.planning.planner import make_plan
from tests.support.calls import send
from tests.support.models import Net, reference, save, weights_of, with_weights

USERS, ITEMS, GENRES, WIDTH = 20, 60, 12, 16
STORED = ("genre", "item_id", "price", "tags")
SCHEMA = FeatureSchema(
    (
        Column("item_id", "INT64"),
        Column("genre", "INT64"),
        Column("tags", "INT64", (3,)),
        Column("price", "FP32", (1,)),
        Column("in_stock", "INT64"),
    )
)


def _sides(net):
    user = net.Gather(net.weight("user", USERS, WIDTH), net.input("user_id", np.int64, "batch"))
    item = net.Gather(net.weight("item", ITEMS, WIDTH), net.input("item_id", np.int64, "batch"))
    genres = net.weight("genres", GENRES, WIDTH)
    genre = net.Gather(genres, net.input("genre", np.int64, "batch"))
    tags = net.ReduceSum(net.Gather(genres, net.input("tags", np.int64, "batch", 3)), net.constant([1]), keepdims=0)
    return user, [item, genre, tags, net.input("price", np.float32, "batch", 1)]


def joint(crossed=False):
    """One network over both sides, with two heads. If `crossed`, it also looks up the pair of user and genre."""
    net = Net(1)
    user, item = _sides(net)
    pair = net.Mod(net.Add("user_id", "genre"), net.constant(GENRES))
    parts = [user, *item, *[net.Gather(net.weight("pairs", GENRES, WIDTH), pair)] * crossed]
    hidden = net.Relu(net.linear("first", net.Concat(*parts, axis=1), (4 + crossed) * WIDTH + 1, 32))
    hidden = net.Relu(net.linear("second", hidden, 32, 32))
    return net.model(
        click=net.Sigmoid(net.linear("click", hidden, 32, 1)), buy=net.Sigmoid(net.linear("buy", hidden, 32, 2))
    )


def two_towers(dot="sum"):
    net = Net(2)
    user, item = _sides(net)
    x = net.Concat(*item, axis=1)
    # As PyTorch's newer exporter does, the item's tower takes the number of rows from the user's input.
    x = net.Reshape(x, net.Concat(net.Shape("user_id", end=1), net.constant([3 * WIDTH + 1]), axis=0))
    u, i = net.linear("second", user, WIDTH, 32), net.Relu(net.linear("first", x, 3 * WIDTH + 1, 32))
    if dot == "sum":
        score = net.ReduceSum(net.Mul(i, u), net.constant([-1]), keepdims=1)
    elif dot == "einsum":
        score = net.Einsum(u, i, equation="bd,bd->b")
    else:
        score = net.MatMul(net.Unsqueeze(u, net.constant([1])), net.Unsqueeze(i, net.constant([2])))
    return net.model(click=net.Sigmoid(net.Mul(score, net.constant(0.2, np.float32))))


def plan_for(model, folder, **brief):
    path = save(model, folder / "model.onnx")
    brief = {"item_key": "item_id", "item_inputs": STORED, "keyed_inputs": ("item_id",)} | brief
    return model, make_plan(path, Brief(**brief)), read_export(path)


class Shop:
    """Item keys are from 1000. `states` has each retained version's weights and vocabulary."""

    def __init__(self, planned, seed=0, items=40, make_backend=open_backend, **options):
        self.onnx, plan, export = planned
        self.random, self.model, self._retained = np.random.default_rng(seed), Model("shop"), []
        keys, rows = np.arange(items) + 1000, np.arange(items) % ITEMS
        vocabulary = Vocabulary(("item_id",), "int64", keys, rows)
        source = Source(1, plan, export.tensors, {"items": vocabulary})
        self.group = SessionGroup(source, GroupOptions(**options), make_backend)
        self.group.start()
        self.states = {1: (weights_of(self.onnx), dict(zip(keys.tolist(), rows.tolist(), strict=True)))}
        self._switch()
        self.records, self._places = {}, {}
        self.stock({key: self.record() for key in keys.tolist()})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.group.close()

    def record(self, **fixed):
        random = self.random
        drawn = {"genre": random.integers(GENRES), "tags": random.integers(GENRES, size=3)}
        return drawn | {"price": random.random(1, np.float32), "in_stock": random.integers(2)} | fixed

    def stock(self, changed, removed=()):
        """Serves other features. A new key takes the first free row, and a removed one leaves a hole."""
        for key in removed:
            del self.records[key], self._places[key]
        free = iter(sorted(set(range(len(self._places) + len(changed))) - set(self._places.values())))
        self._places |= {key: next(free) for key in changed if key not in self._places}
        self.records |= {key: record | {"item_id": key} for key, record in changed.items()}
        keys, rows = np.array(list(self._places), np.int64), np.array(list(self._places.values()), np.int64)
        size = int(rows.max(initial=0)) + 1
        tables = {column.table: np.zeros((size, *column.shape), column.dtype) for column in SCHEMA.columns}
        for column in SCHEMA.columns if len(keys) else ():
            tables[column.table][rows] = [self.records[key][column.name] for key in self._places]
        vocabulary = Vocabulary(("item_id",), "int64", keys, rows)
        held = FeatureSet(1, SCHEMA, size, lambda name, a, b: tables[name][a:b], vocabulary, np.zeros(1, np.int64))
        self.model.features = FeatureSets([held.newest], self.model.features)

    def train(self, parent=None, rows=None, weights=(), keys=None, forgotten=()):
        """A delta with new values for some rows and weights, and new rows for some keys. Returns its number."""
        parent, number = parent or max(self.states), max(self.states) + 1
        values, vocabulary = (dict(part) for part in self.states[parent])
        changes = {}
        for name, ids in (rows or {}).items():
            size = max(len(values[name]), max(ids) + 1)
            values[name] = np.pad(values[name], ((0, size - len(values[name])), (0, 0)))
            values[name][ids] = self.random.standard_normal((len(ids), WIDTH)) * 0.5
            changes[name] = Rows(np.array(ids), values[name][ids], size)
        values |= {name: self.random.permutation(values[name]) for name in weights}
        keys = keys or {}
        vocabulary = {key: row for key, row in vocabulary.items() if key not in forgotten} | keys
        mapping = Keys(*(np.array(list(part), np.int64) for part in (keys, keys.values(), forgotten)))
        whole = {name: values[name] for name in weights}
        self.group.apply(number, parent, Delta(changes, whole, {"items": mapping} if keys or forgotten else {}))
        self.states = {n: self.states[n] for n in sorted(self.states)[-2:]} | {number: (values, vocabulary)}
        self._switch()
        self.group.retain(self.states)
        return number

    def can_score(self, key, version=None):
        weights, vocabulary = self.states[version or max(self.states)]
        record = self.records[key]
        return key in vocabulary and max(record["genre"], *record["tags"]) < len(weights["genres"])

    def expected(self, user, keys, version=None, **sent):
        weights, vocabulary = self.states[version or max(self.states)]
        inputs = {name: np.array([self.records[key][name] for key in keys]) for name in STORED}
        inputs |= {"user_id": np.array([user]), "item_id": np.array([vocabulary[key] for key in keys])} | sent
        return reference(with_weights(self.onnx, **weights), inputs)

    def by_id(self, user, keys, version=None, **sent):
        inputs = {"user_id": np.array([user]), "item_id": np.array(keys)} | sent
        return send(self.model.submit, inputs, version=version)

    def recommend(self, user, k, version=None, exclude=None, prepare=lambda _: None, **top):
        def submit(request):
            request.top = TopK(k, candidates="item_id", **top)
            prepare(request)
            self.model.submit(request)

        inputs = {"user_id": np.atleast_1d(user)} | (
            {} if exclude is None else {"candidates_exclude": np.array(exclude)}
        )
        return send(submit, inputs, version=version)

    def assert_best(self, answer, user, keys, k, version=None, tolerance=1e-5):
        """The answer has the best `k` of `keys`, in order, each with its own outputs."""
        got = answer["top_k_keys"].tolist()
        assert len(got) == len(set(got)) == min(k, len(keys))
        assert set(got) <= set(keys)
        if keys:
            wanted = self.expected(user, keys, version)
            for name, values in wanted.items():
                np.testing.assert_allclose(answer[name], values[[keys.index(key) for key in got]], atol=tolerance)
            best = np.sort(wanted["click"].ravel())[::-1][:k]
            np.testing.assert_allclose(answer["click"].ravel(), best, atol=tolerance)

    def _switch(self):
        kept = [entry for entry in self._retained if entry.number in self.states]
        self._retained = [*kept, Retained(self.group.newest, self.group)]
        self.model.switch(Versions(self._retained))
