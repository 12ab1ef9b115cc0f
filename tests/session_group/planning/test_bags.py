"""EmbeddingBag, spelt as a Loop over offsets."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from session_group.delta import Delta, Rows, Vocabulary
from session_group.errors import InvalidRequestError, UnknownIdError
from tests.support.calls import call
from tests.support.models import Net, assert_close, reference, weights_of, with_weights


def bag_model(
    reduction="ReduceMean", scaled=False, last_offset=False, rectangular=False, twist=None, then=None, longest=None
):
    net = Net()
    table, zero, one = net.weight("table", 30, 4), net.constant([0]), net.constant([1])
    if rectangular:
        ids = net.Reshape(net.input("ids", np.int64, "batch", 5), net.constant([-1]))
        offsets = net.Range(net.constant(0), net.ReduceProd(net.Shape("ids"), keepdims=0), net.constant(5))
    else:
        ids = net.input("ids", np.int64, "count")
        offsets = net.Cast(net.input("offsets", np.int32, "batch" + "+1" * last_offset), to=TensorProto.INT64)
    rows = net.Gather(table, ids)
    if scaled:
        rows = net.Mul(rows, net.Unsqueeze(net.input("scales", np.float32, "count"), one))
    if twist:
        rows = twist(net, rows, ids)
    bounds = offsets if last_offset else net.Concat(offsets, net.Shape(ids), axis=0)

    node, value = helper.make_node, helper.make_tensor_value_info
    inputs, axes = (["taken", zero], {}) if reduction == "ReduceSum" else (["taken"], {"axes": [0]})
    body = helper.make_graph(
        [
            node("Unsqueeze", ["turn", zero], ["this"]),
            node("Add", ["this", one], ["next"]),
            node("Gather", [bounds, "this"], ["start"]),
            node("Gather", [bounds, "next"], ["end"]),
            node("Add", ["start", net.constant([longest or 0])], ["cap"]),
            node("Min", ["end", "cap"], ["stop"]) if longest else node("Identity", ["end"], ["stop"]),
            node("Slice", [rows, "start", "stop", zero], ["taken"]),
            node(reduction, inputs, ["pooled"], keepdims=0, **axes),
            node("Identity", ["go"], ["more"]),
        ],
        "bag",
        [value("turn", TensorProto.INT64, []), value("go", TensorProto.BOOL, [])],
        [value("more", TensorProto.BOOL, []), value("pooled", TensorProto.FLOAT, None)],
    )
    bags = net.Loop(net.Sub(net.Size(bounds), net.constant(1)), net.constant(True, bool), body=body)
    bags = then(net, bags) if then else bags
    return net.model(y=net.Add(net.Tanh(bags), net.input("x", np.float32, "batch", 1)))


def request(lengths, scaled=False, last_offset=False, **_):
    random = np.random.default_rng(len(lengths))
    arrays = {"ids": random.integers(30, size=sum(lengths)), "x": random.random((len(lengths), 1), np.float32)}
    arrays["offsets"] = np.cumsum([0, *lengths], dtype=np.int32)[: len(lengths) + last_offset]
    return arrays | ({"scales": random.random(sum(lengths), np.float32)} if scaled else {})


@pytest.mark.parametrize(
    "form", [{}, {"reduction": "ReduceSum", "scaled": True}, {"reduction": "ReduceMax"}, {"last_offset": True}], ids=str
)
def test_bags_are_pooled_split_and_updated(serve, form):
    group = serve(model := bag_model(**form), max_batch_rows=3)
    assert (group.plan.fused, group.plan.unbatched, group.plan.dense.weights) == ({"EmbeddingBag": 1}, None, ())
    arrays = request([2, 0, 90, 1, 0, 3, 3], **form)
    assert_close(call(group.submit, arrays), reference(model, arrays, broadcast=False))
    table = weights_of(model)["table"][::-1].copy()
    group.apply(2, 1, Delta({"table": Rows(np.arange(30), table, 30)}))
    assert_close(call(group.submit, arrays), reference(with_weights(model, table=table), arrays, broadcast=False))


def test_one_bag_is_broadcast_and_repeated_bags_are_one_user(serve):
    group = serve(model := bag_model(), shared_inputs=("ids", "offsets"))
    x = np.float32([[1], [2], [3]])
    repeated = {"ids": np.array([4, 9] * 3), "offsets": np.int32([0, 2, 4]), "x": x}
    wanted = reference(model, repeated)
    assert_close(call(group.submit, {"ids": np.array([4, 9]), "offsets": np.int32([0]), "x": x}), wanted)
    assert_close(call(group.submit, repeated), wanted)
    assert group.plan.shared_inputs() == ["ids", "offsets"]


def test_bags_of_one_length_become_a_lookup_and_a_reduction(serve):
    group = serve(model := bag_model(rectangular=True))
    assert (group.plan.fused, group.plan.tables) == ({"EmbeddingBag": 1}, ("table",))
    arrays = {"ids": np.arange(15).reshape(3, 5), "x": np.ones((3, 1), np.float32)}
    assert_close(call(group.submit, arrays), reference(model, arrays))


def masked(net, rows, ids):
    kept = net.Cast(net.Not(net.Equal(ids, net.constant(17))), to=TensorProto.FLOAT)
    return net.Mul(rows, net.Unsqueeze(kept, net.constant([1])))


@pytest.mark.parametrize(
    ("reduction", "twist", "fused"),
    [
        ("ReduceSum", masked, True),
        ("ReduceMean", masked, False),
        ("ReduceSum", lambda net, rows, _: net.Min(rows, net.constant(50, np.float32)), False),
    ],
)
def test_a_padding_id_is_noticed_and_what_is_not_a_bag_is_left_alone(serve, reduction, twist, fused):
    group = serve(model := bag_model(reduction, twist=twist))
    assert bool(group.plan.bags) == fused
    arrays = request([2, 3]) | {"ids": np.array([17, 3, 5, 17, 6])}
    assert_close(call(group.submit, arrays), reference(model, arrays))


def doubled_for_one_id(net, rows, ids):
    """The id is mentioned nowhere, being worked out."""
    special = net.Equal(net.Mul(ids, net.constant(1000)), net.constant(23_000))
    return net.Where(net.Unsqueeze(special, net.constant([1])), net.Add(rows, rows), rows)


def clipped(net, rows, _):
    limit = net.constant(5, np.float32)
    return net.Where(net.Greater(rows, limit), limit, rows)


def halved_in_long_lists(net, rows, ids):
    is_long = net.Cast(net.Greater(net.Size(ids), net.constant(400)), to=TensorProto.FLOAT)
    return net.Div(rows, net.Add(is_long, net.constant(1, np.float32)))


@pytest.mark.parametrize("rectangular", [False, True])
@pytest.mark.parametrize(
    "step", [{"twist": doubled_for_one_id}, {"twist": clipped}, {"twist": halved_in_long_lists}, {"longest": 64}]
)
def test_a_loop_with_one_more_step_that_samples_miss_runs_as_exported(serve, rectangular, step):
    group = serve(model := bag_model("ReduceSum", rectangular=rectangular, **step))
    assert "EmbeddingBag" not in group.plan.fused
    table = weights_of(model)["table"] * 20
    group.apply(2, 1, Delta(weights={"table": table}))
    arrays = request([3, 500, 2])
    if rectangular:
        arrays = {"ids": arrays["ids"].reshape(-1, 5), "x": np.ones((101, 1), np.float32)}
    assert_close(call(group.submit, arrays), reference(with_weights(model, table=table), arrays, broadcast=False))


def test_the_ids_of_a_bag_can_be_keyed(serve):
    keys = Vocabulary(("ids",), "string", np.array(["a", "b"], object), np.array([7, 9]))
    group = serve(model := bag_model(), vocabularies={"ids": keys})
    arrays = request([1, 2])
    wanted = reference(model, arrays | {"ids": np.array([9, 7, 9])})
    assert_close(call(group.submit, arrays | {"ids": np.array(["b", "a", "b"])}), wanted)
    with pytest.raises(UnknownIdError, match='key "c"'):
        call(group.submit, arrays | {"ids": np.array(["b", "c", "b"])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": np.int32([3, 1])}, 'input "offsets": offset 1 at position 1'),
        ({"offsets": np.int32([0, 9])}, 'input "offsets": offset 9 at position 1'),
        ({"offsets": np.int32([-1, 2])}, 'input "offsets": offset -1 at position 0'),
        ({"offsets": np.int32([0, 1, 2])}, 'input "offsets" has 3 rows'),
        ({"ids": np.array([0, 0, 0, 0, 30])}, 'input "ids": id 30 is outside'),
    ],
)
def test_bad_bags_are_refused_naming_the_input(serve, change, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(serve(bag_model()).submit, request([2, 3]) | change)


@pytest.mark.parametrize("rectangular", [False, True])
@pytest.mark.parametrize(
    ("reduction", "twist", "zero_rows"), [("ReduceSum", masked, 17), ("ReduceMean", None, slice(None))]
)
def test_rows_that_start_as_zeros_do_not_hide_what_a_bag_does(serve, rectangular, reduction, twist, zero_rows):
    trained = bag_model(reduction, rectangular=rectangular, twist=twist)
    table = weights_of(trained)["table"]
    untrained = table.copy()
    untrained[zero_rows] = 0
    group = serve(with_weights(trained, table=untrained))
    group.apply(2, 1, Delta(weights={"table": table}))
    ids = np.array([17, 3, 5, 17, 6])
    arrays = {"ids": ids[None], "x": np.ones((1, 1), np.float32)} if rectangular else request([2, 3]) | {"ids": ids}
    assert_close(call(group.submit, arrays), reference(trained, arrays, broadcast=False))


def test_ids_that_are_computed_from_a_pooled_bag(serve):
    def codes(net, bags):
        ids = net.Mod(net.Cast(bags, to=TensorProto.INT64), net.constant(7))
        return net.Flatten(net.Gather(net.weight("codes", 7, 2), ids), axis=1)

    model = bag_model("ReduceSum", then=codes)
    group = serve(model := with_weights(model, table=np.rint(weights_of(model)["table"] * 10)))
    assert (group.plan.fused, group.plan.tables) == ({"EmbeddingBag": 1}, ("codes", "table"))
    arrays = request([2, 1, 5, 3])
    assert_close(call(group.submit, arrays), reference(model, arrays, broadcast=False))
