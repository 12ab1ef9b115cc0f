"""Tiny real ONNX models, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """Builds a graph: `net.Relu(x)` adds a node and returns the name of its output."""

    def __init__(self, seed=0, opset=17):
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.opset = [], [], {}, opset

    def input(self, name, dtype, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value, dtype=np.int64, name=None):
        name = name or f"constant{len(self.initializers)}"
        self.initializers[name] = np.array(value, dtype)
        return name

    def weight(self, name, *shape, scale=0.5):
        return self.constant(self.random.standard_normal(shape) * scale, np.float32, name)

    def linear(self, name, x, fan_in, fan_out):
        matrix = self.weight(f"{name}.weight", fan_out, fan_in, scale=fan_in**-0.5)
        return self.Gemm(x, matrix, self.weight(f"{name}.bias", fan_out), transB=1)

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*inputs, domain=None, **attributes):
            output = f"{operator.lower()}{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, inputs, [output], domain=domain, **attributes))
            return output

        return add

    def model(self, dtype=np.float32, **outputs):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            [*self.nodes, *(helper.make_node("Identity", [value], [name]) for name, value in outputs.items())],
            "net",
            self.inputs,
            [helper.make_tensor_value_info(name, kind, None) for name in outputs],
            [numpy_helper.from_array(value, name) for name, value in self.initializers.items()],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("ai.onnx.ml", 2)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def ranker(seed=0, users=50, items=80, width=8, hidden=16, id_type=np.int64):
    """Inputs user_id, history (of any length), item_id and price; tables `user` and `item`; outputs score and logit."""
    net = Net(seed)
    user_id, history = net.input("user_id", id_type, "batch"), net.input("history", id_type, "batch", "length")
    item_id, price = net.input("item_id", id_type, "batch"), net.input("price", np.float32, "batch", 1)
    user, item = net.weight("user", users, width), net.weight("item", items, width)
    pooled = net.ReduceSum(net.Gather(item, history), net.constant([1]), keepdims=0)
    x = net.Concat(net.Gather(user, user_id), pooled, net.Gather(item, item_id), price, axis=1)
    logit = net.linear("head", net.Relu(net.linear("hidden", x, 3 * width + 1, hidden)), hidden, 1)
    return net.model(score=net.Sigmoid(logit), logit=logit)


def ranking_request(seed=0, candidates=5, length=3, users=50, items=80):
    """For `ranker`: one row of each of the user's inputs."""
    random = np.random.default_rng(seed)
    return {
        "user_id": random.integers(users, size=1),
        "history": random.integers(items, size=(1, length)),
        "item_id": random.integers(items, size=candidates),
        "price": random.random((candidates, 1), np.float32),
    }


def echo(rows=16, width=4):
    """Shows what is served: `rows` is table[id], and `dense` repeats the dense weight `gain` for each id."""
    net = Net()
    table = net.constant(np.arange(rows * width).reshape(rows, width), np.float32, "table")
    looked_up = net.Gather(table, net.input("id", np.int64, "batch"))
    gain = net.constant(np.ones(width), np.float32, "gain")
    return net.model(rows=looked_up, dense=net.Add(net.Mul(looked_up, net.constant(0, np.float32)), gain))


def with_weights(model, **weights):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in changed.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(weights[tensor.name]), tensor.name))
    return changed


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer}


def save(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, **options)
    return path


def reference(model, inputs, broadcast=True):
    """ONNX Runtime's answer on the original graph, with one-row inputs repeated."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    if broadcast:
        rows = max(len(array) for array in inputs.values())
        inputs = {name: np.repeat(array, rows, 0) if len(array) == 1 else array for name, array in inputs.items()}
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_close(got, wanted, tolerance=1e-5):
    assert got.keys() == wanted.keys()
    for name, values in wanted.items():
        assert got[name].shape == values.shape, name
        np.testing.assert_allclose(got[name], values, atol=tolerance, rtol=tolerance, err_msg=name)
