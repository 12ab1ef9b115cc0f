"""An export that transposes its weights at run time, as `TorchPublisher`'s does, is planned like one that does not."""

import numpy as np

from session_group.delta import Delta, Rows
from tests.support.calls import call
from tests.support.models import Net, assert_close, reference, weights_of, with_weights

REQUEST = {"history": np.array([[3, 1, 4, 1, 5]]), "item_id": np.array([9, 2, 6])}


def target_attention(transposing, tied=False):
    net = Net()

    def layer(name, x, fan_in, fan_out):
        values = net.random.standard_normal((fan_out, fan_in)) * fan_in**-0.5
        if transposing:
            return net.MatMul(x, net.Transpose(net.constant(values, np.float32, name), perm=[1, 0]))
        return net.MatMul(x, net.constant(values.T, np.float32, name))

    table = net.weight("item", 40, 32)
    k = net.Gather(table, net.input("history", np.int64, "batch", 5))
    item = net.Gather(table, net.input("item_id", np.int64, "batch"))
    q = net.Expand(net.Unsqueeze(item, net.constant([1])), net.Shape(k))
    hidden = net.Relu(layer("attention", net.Concat(q, k, net.Sub(q, k), net.Mul(q, k), axis=2), 128, 64))
    user = net.ReduceSum(net.Mul(layer("share", hidden, 64, 1), k), net.constant([1]), keepdims=0)
    if tied:
        return net.model(score=net.MatMul(user, net.Transpose(table)))
    return net.model(score=net.Sigmoid(layer("head", net.Concat(user, item, axis=1), 64, 1)))


def test_the_same_layers_are_split_and_lowered(planned):
    brief = {"shared_inputs": ("history",), "precision": "int8", "max_score_error": 1, "examples": [REQUEST]}
    plain, transposing = (planned(target_attention(each), **brief)[0] for each in (False, True))
    assert plain.fused["attention"] == 1
    assert (transposing.fused, transposing.sharing, transposing.notes) == (plain.fused, plain.sharing, plain.notes)
    assert transposing.lowering.layers == plain.lowering.layers != {}


def test_deltas_reach_a_transposed_weight_and_a_transposed_table(serve):
    group = serve(model := target_attention(True, tied=True), shared_inputs=("history",))
    weights = {name: -weights_of(model)[name][::-1] for name in ("attention", "item")}
    group.apply(2, 1, Delta({"item": Rows(np.arange(40), weights["item"], 40)}, {"attention": weights["attention"]}))
    whole = REQUEST | {"history": np.repeat(REQUEST["history"], 3, 0)}
    assert_close(call(group.submit, REQUEST), reference(with_weights(model, **weights), whole))
