"""Rankers made of random steps. Some treat the candidates apart, and some have a rule about the whole list."""

import numpy as np
from onnx import TensorProto, helper

from session_group.backends.runtime import CpuGraph
from session_group.graph.graph import reads
from tests.support.models import Net

USER = ("user_id", "history", "tags")
IDS, WIDTH = 12, 4
_ROWS, _LENGTH = 7, 5  # of the request that steps are tried on; no other size is a multiple of either
_END = 2**63 - 1
_MOST_ENTRIES = 8000


def random_request(random, rows, length, tags, users=1):
    return {
        "user_id": random.integers(IDS, size=users),
        "history": random.integers(IDS, size=(users, length)),
        "tags": random.integers(IDS, size=(users, tags)),
        "item_id": random.integers(IDS, size=rows),
        "price": random.random((rows, 1), np.float32),
    }


def _pruned(model):
    """Without the nodes that feed no output, as exporters write it. The server never runs those."""
    needed = {value.name for value in model.graph.output}
    for position, node in reversed(list(enumerate(model.graph.node))):
        if needed.isdisjoint(node.output):
            del model.graph.node[position]
        else:
            needed.update(reads(node))
    return model


class RandomRanker:
    """`model` scores from plain features and from the results of some steps, each applied to an earlier value.

    A step is kept if ONNX Runtime runs it on one request, whose shapes then guide the next.
    """

    def __init__(self, seed):
        self.random, net = np.random.default_rng(seed), Net(seed, opset=(13, 17, 18)[seed % 3])
        self.net, self.shapes = net, {}
        self.request = random_request(self.random, _ROWS, _LENGTH, _LENGTH, _ROWS)
        self.ids = [net.input("user_id", np.int64, "batch"), net.input("item_id", np.int64, "batch")]
        self.ids += [net.input("history", np.int64, "batch", "length"), net.input("tags", np.int64, "batch", "tags")]
        tables = net.weight("users", IDS, WIDTH), *[net.weight("items", IDS, WIDTH)] * 3
        user, item, *lists = map(net.Gather, tables, self.ids)
        self.shapes = dict.fromkeys((user, item), (_ROWS, WIDTH)) | dict.fromkeys(lists, (_ROWS, _LENGTH, WIDTH))
        features = [user, *(self.reduced("ReduceSum", one, [1]) for one in lists), item]
        features.append(net.input("price", np.float32, "batch", 1))

        self.daring = self.pick([0, 0.1, 0.4])  # the chance that a step may choose the candidate axis
        outputs = {}
        for _ in range(self.random.integers(1, 3)):
            value = self.pick([*self.shapes, *lists])
            for _ in range(self.random.integers(1, 7)):
                value = self.tried(self.pick(_STEPS), value)
            if self.shapes[value := self.tried(RandomRanker.column, value)] == (_ROWS, 1):
                features.insert(self.random.integers(len(features)), value)
            else:
                outputs["extra"] = value
        score = net.linear("head", net.Concat(*features, axis=1), len(features) + 4 * (WIDTH - 1), 2)
        self.model = _pruned(net.model(score=score, **outputs))

    def tried(self, step, value):
        count = len(self.net.nodes)
        try:
            result = step(self, value, self.shapes[value])
            # Unoptimised, since some of the runtime's fusions let a node pass that it would refuse.
            (array,) = CpuGraph(_pruned(self.net.model(y=result)).SerializeToString(), optimise=False).run(self.request)
            if 0 < array.size <= _MOST_ENTRIES and array.ndim <= 4 and np.abs(array).max() < 50:
                self.shapes[result] = array.shape
                return result
        except Exception:  # the step does not fit this value
            pass
        del self.net.nodes[count:]
        return value

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def axis(self, shape):
        dares = self.random.random() < self.daring
        return self.pick([n for n, size in enumerate(shape) if dares or size % _ROWS]) - self.pick([0, len(shape)])

    def ints(self, *values):
        return self.net.constant(values)

    def size(self, value, axis):
        """As a vector of one. A length is sometimes read from an input that has it on the sample request."""
        size, source = self.shapes[value][axis], (value, axis)
        if size in (_ROWS, _LENGTH) and self.pick([0, 1]):
            source = (self.pick(self.ids), 0) if size == _ROWS else (self.pick(self.ids[2:]), 1)
        return self.net.Gather(self.net.Shape(source[0]), self.ints(source[1]))

    def scalar(self, vector):
        return self.net.Squeeze(vector, self.ints(0))

    def floats(self, value):
        return self.net.Cast(value, to=TensorProto.FLOAT)

    def weight(self, *shape):
        return self.net.weight(f"w{len(self.net.initializers)}", *shape)

    def reduced(self, kind, value, axes, keep=0):
        if kind == "ReduceSum" or self.net.opset >= 18:
            return getattr(self.net, kind)(value, self.ints(*axes), keepdims=keep)
        return getattr(self.net, kind)(value, axes=axes, keepdims=keep)

    def column(self, x, shape):
        rows = shape.index(_ROWS)
        x = self.net.Tanh(self.net.Add(x, self.net.constant(0.3, np.float32)))
        if others := [axis for axis in range(len(shape)) if axis != rows]:
            x = self.reduced("ReduceSum", x, others)
        return self.net.Unsqueeze(self.net.Mul(x, self.net.constant(0.1, np.float32)), self.ints(1))

    def combine(self, x, shape):
        other = self.pick(list(self.shapes))
        if len(self.shapes[other]) < len(shape) and self.pick([0, 1, 1]):
            other = self.net.Unsqueeze(other, self.ints(1))
        return getattr(self.net, self.pick(["Add", "Mul", "Sub", "Max"]))(x, other)

    def join(self, x, shape):
        alike = [name for name, other in self.shapes.items() if len(other) == len(shape)]
        return self.net.Concat(x, self.pick(alike), axis=self.axis(shape))

    def mask(self, x, shape):
        kept = self.net.Greater(self.pick(self.ids), self.net.constant(self.random.integers(IDS)))
        for _ in range(self.random.integers(3)):
            kept = self.net.Unsqueeze(kept, self.ints(-1))
        return self.net.Where(kept, x, self.net.constant(-1, np.float32))

    def layer(self, x, shape):
        width = self.pick([1, WIDTH, 6])
        return self.net.Tanh(self.net.Add(self.net.MatMul(x, self.weight(shape[-1], width)), self.weight(width)))

    def product(self, x, shape):
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        if len(shape) == 2 and self.random.random() > self.daring:
            return self.net.Einsum(x, x, equation="ni,nj->nij")
        return self.net.MatMul(x, self.net.Transpose(self.pick([x, *self.shapes]), perm=order))

    def reduce(self, x, shape):
        kind = self.pick(["ReduceSum", "ReduceMean", "ReduceMax"])
        return self.reduced(kind, x, [self.axis(shape)], self.pick([0, 1]))

    def centre(self, x, shape):
        return self.net.Sub(x, self.reduced("ReduceMean", x, [self.axis(shape)], self.pick([0, 1, 1])))

    def softmax(self, x, shape):
        return self.net.Softmax(x, axis=self.axis(shape))

    def scan(self, x, shape):
        return self.net.CumSum(x, self.net.constant(self.axis(shape)), reverse=self.pick([0, 1]))

    def sort(self, x, shape):
        axis = self.axis(shape)
        sorted_values = self.net.TopK(x, self.pick([self.size(x, axis), self.ints(1), self.ints(2)]), axis=axis)
        self.net.nodes[-1].output.append(f"{sorted_values}/places")
        return sorted_values

    def transpose(self, x, shape):
        return self.net.Transpose(x, perm=self.random.permutation(len(shape)).tolist())

    def cut(self, x, shape):
        start, end, step = self.pick(
            [(0, 1, 1), (-1, _END, 1), (-3, _END, 1), (1, _END, 1), (0, 4, 2), (-1, -_END, -1)]
        )
        return self.net.Slice(x, *map(self.ints, (start, end, self.axis(shape), step)))

    def take(self, x, shape):
        x = self.layer(x, shape) if self.pick([0, 1]) else x
        return self.net.Gather(x, self.net.constant(self.pick([0, -1, 1, [0], [1, 0]])), axis=self.axis(shape))

    def last(self, x, shape):
        """One position of a sequence, after it has met another and passed a layer."""
        other = self.pick([name for name, sizes in self.shapes.items() if sizes == shape])
        y = self.layer(self.net.Add(x, other), shape)
        if self.pick([0, 1]):
            return self.net.Gather(y, self.net.constant(self.pick([0, 1, -1])), axis=1)
        return self.net.Slice(y, *map(self.ints, (*self.pick([(0, 1), (1, 2), (-1, _END)]), 1)))

    def pad(self, x, shape):
        pads = np.zeros((2, len(shape)), int)
        pads[self.pick([0, 1]), self.axis(shape)] = 1
        return self.net.Pad(x, self.ints(*pads.flat))

    def repeat(self, x, shape):
        axis = self.random.integers(len(shape))
        return self.net.Tile(x, self.ints(*(1 + (np.arange(len(shape)) == axis))))

    def expand(self, x, shape):
        axis, model = self.random.integers(len(shape) + 1), self.pick(list(self.shapes))
        sizes = [self.ints(1)] * (len(shape) + 1)
        sizes[axis] = self.size(model, self.axis(self.shapes[model]))
        return self.net.Expand(self.net.Unsqueeze(x, self.ints(axis)), self.net.Concat(*sizes, axis=0))

    def squeeze(self, x, shape):
        return self.net.Squeeze(x)

    def flatten(self, x, shape):
        return self.net.Flatten(x, axis=int(self.random.integers(len(shape) + 1)))

    def regroup(self, x, shape):
        """Merges the leading axes for a layer and splits them again, sometimes in another order."""
        sizes = [self.size(x, axis) for axis in range(len(shape) - 1)]
        if self.random.random() < 2 * self.daring:
            self.random.shuffle(sizes)
        if self.pick([0, 1]):
            sizes[self.random.integers(len(sizes))] = self.ints(-1)
        flat = self.net.MatMul(self.net.Reshape(x, self.ints(-1, shape[-1])), self.weight(shape[-1], WIDTH))
        return self.net.Reshape(flat, self.net.Concat(*sizes, self.ints(WIDTH), axis=0))

    def reshape(self, x, shape):
        return self.net.Reshape(x, self.ints(*self.pick([(0, -1), (-1, 2), (0, 2, -1), (-1, _LENGTH, 2), (2, -1)])))

    def count(self, x, shape):
        """A size as a feature. It shows only from 10 on."""
        tens = self.net.Div(self.size(x, self.axis(shape)), self.ints(self.pick([1, 10])))
        return self.net.Add(x, self.net.Gather(self.weight(3), self.net.Min(tens, self.ints(2))))

    def places(self, x, shape):
        axis = self.axis(shape) % len(shape)
        places = self.net.Range(self.net.constant(0), self.scalar(self.size(x, axis)), self.net.constant(1))
        if self.pick([0, 1]):
            return self.net.Gather(x, places, axis=self.pick([axis, 0]))
        column = self.net.Reshape(self.floats(places), self.ints(-1, *[1] * (len(shape) - axis - 1)))
        return self.net.Add(x, self.net.Sin(column))

    def own_entry(self, x, shape):
        """`x[arange(rows), item_id % 2]`, or with the two indices the other way round."""
        rows = self.net.Range(self.net.constant(0), self.scalar(self.size(x, 0)), self.net.constant(1))
        columns = [self.net.Unsqueeze(one, self.ints(1)) for one in (rows, self.net.Mod("item_id", self.ints(2)))]
        return self.net.GatherND(
            x, self.net.Concat(*columns[:: -1 if self.random.random() < self.daring else 1], axis=1)
        )

    def attend(self, x, shape):
        """Target attention, as DIN has it."""
        item = self.net.Unsqueeze(self.net.Gather("items", "item_id"), self.ints(1))
        query = self.net.Expand(item, self.net.Concat(self.ints(1), self.size(x, 1), self.ints(1), axis=0))
        joined = self.net.Concat(query, x, self.net.Sub(query, x), self.net.Mul(query, x), axis=-1)
        weights = self.reduced("ReduceSum", self.net.MatMul(joined, self.weight(4 * WIDTH, 2)), [2])
        return self.reduced("ReduceSum", self.net.Mul(self.net.Unsqueeze(weights, self.ints(2)), x), [1])

    def branch(self, x, shape):
        is_long = self.net.Greater(self.size(x, self.axis(shape)), self.ints(self.pick([1, 4, 10])))
        bodies = (self.body([], lambda: self.pick(_INNER_STEPS)(self, x, shape)) for _ in range(2))
        return self.net.If(is_long, **dict(zip(("then_branch", "else_branch"), bodies, strict=True)))

    def loop(self, x, shape):
        """Over one axis. Each turn reads its own place on that axis or, when daring, the place at half of it."""
        axis, turn = int(self.random.integers(len(shape))), f"turn{len(self.net.nodes)}"

        def read():
            place = self.net.Div(turn, self.net.constant(2)) if self.random.random() < self.daring else turn
            return self.net.Tanh(self.net.Gather(x, place, axis=axis))

        return self.net.Loop(self.scalar(self.size(x, axis)), "", body=self.body([turn], read))

    def body(self, turn, build):
        start, declare = len(self.net.nodes), helper.make_tensor_value_info
        outputs = [declare(self.net.Identity(build()), TensorProto.FLOAT, None)]
        inputs = [declare(name, TensorProto.INT64, []) for name in turn]
        if turn:
            inputs.append(declare(going := f"{turn[0]}/going", TensorProto.BOOL, []))
            outputs.insert(0, declare(self.net.Identity(going), TensorProto.BOOL, []))
        graph = helper.make_graph(self.net.nodes[start:], "body", inputs, outputs)
        for node in self.net.nodes[start:]:  # the net numbers its names by its nodes, so these keep their places
            node.CopyFrom(helper.make_node("Constant", [], [f"{node.output[0]}/unused"], value_int=0))
        return graph


_INNER_STEPS = [getattr(RandomRanker, name) for name in ("softmax", "scan", "centre", "count")]
_NAMES = """
    combine combine combine join mask layer product reduce sort transpose transpose cut take last last pad repeat expand
    squeeze flatten regroup regroup reshape places own_entry attend attend attend branch loop
"""
_STEPS = _INNER_STEPS + [getattr(RandomRanker, name) for name in _NAMES.split()]
