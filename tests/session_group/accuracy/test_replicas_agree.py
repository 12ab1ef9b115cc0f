"""A replica that reached a version by deltas gives the scores of one that started there."""

import numpy as np
import onnx
import pytest

from session_group.accuracy.precision_gate import Choice
from session_group.backends.cpu.backend import Reference
from session_group.delta import Delta, Keys, Rows, Vocabulary
from session_group.errors import ReplanError
from session_group.graph.export import read_export
from session_group.plan import Packed
from tests.support.calls import call
from tests.support.models import Net, assert_close, ranker, ranking_request, reference, weights_of, with_weights
from tests.support.shared import Case, needs_cases

ROWS = 1500
REQUEST = {"id": np.arange(40)}
EXAMPLES = [{"id": np.arange(start, start + 4)} for start in range(0, 96, 4)]


def model(rows=ROWS):
    """The first layer ignores column 0 of its table. A huge value there drowns the others once they are in INT8."""
    net = Net()
    x = net.Gather(net.weight("table", rows, 32), net.input("id", np.int64, "batch"))
    x = net.Relu(net.linear("second", net.Relu(net.linear("first", x, 32, 32)), 32, 32))
    net.initializers["first.weight"][:, 0] = 0
    return net.model(score=net.Sigmoid(net.linear("head", x, 32, 1)))


TABLE = weights_of(model())["table"]
DROWNED = np.where(np.arange(32) == 0, np.float32(1e3), TABLE)


def rows_delta(table, ids=None):
    ids = np.arange(len(table)) if ids is None else np.asarray(ids)
    return Delta({"table": Rows(ids, table[ids], len(table))})


def levels(group):
    return [level.partition(":")[0] for level in group.plan.lowering.layers.values()]


def assert_agree(old, fresh, request=REQUEST):
    assert_close(call(old.submit, request), call(fresh.submit, request), 0)


def test_five_deltas_with_24_warm_up_requests(serve):
    choices = {"precision": "int8", "shared_inputs": ("user_id", "history"), "max_score_error": 0.05}
    choices["examples"] = [ranking_request(seed, 20) for seed in range(24)]
    old = serve(ranker(width=16, hidden=64), **choices)
    for number in range(2, 7):
        weights = weights_of(ranker(number, width=16, hidden=64))
        old.apply(number, number - 1, Delta(weights={n: w for n, w in weights.items() if w.dtype == np.float32}))
    request = ranking_request(99, 20)
    request["price"][:3, 0] = 5, 9, 1e4  # around the limit beyond which a row is answered in FP32
    assert_agree(old, serve(ranker(6, width=16, hidden=64), **choices), request)


@pytest.mark.parametrize("examples", [(), EXAMPLES], ids=["generated", "warm-up"])
def test_a_layer_leaves_int8_and_returns_at_the_same_small_row_delta_as_on_a_fresh_replica(serve, examples):
    choices = {"precision": "int8", "examples": examples}
    old, table, seen = serve(model(), **choices), TABLE.copy(), []
    steps = [
        (DROWNED, [0]),
        (DROWNED, range(1, 7)),
        (DROWNED, range(7, 13)),
        (DROWNED, range(ROWS)),
        (TABLE, range(1, ROWS)),
    ]
    for number, (source, ids) in enumerate(steps, 2):
        table[ids] = source[ids]
        old.apply(number, number - 1, rows_delta(table, ids))
        fresh = serve(with_weights(model(), table=table), **choices)
        assert_agree(old, fresh)
        seen.append(levels(fresh)[0])
    assert (seen[0], *seen[-2:]) == ("int8 by row", "fp32", "int8 by row")
    old.apply(9, 5, Delta())
    assert_agree(old, serve(with_weights(model(), table=DROWNED), **choices))


def test_a_replica_that_started_with_a_layer_in_fp32_takes_it_to_int8(serve):
    old = serve(with_weights(model(), table=DROWNED), precision="int8")
    assert levels(old)[0] == "fp32"
    old.apply(2, 1, rows_delta(TABLE))
    assert_agree(old, serve(model(), precision="int8"))


def test_a_row_delta_scores_only_the_judged_rows_that_it_touches(serve, monkeypatch):
    group, scored, compute = serve(model(), precision="int8", examples=EXAMPLES), [], Reference.compute
    group.apply(2, 1, rows_delta(TABLE, [5]))

    def counted(self, weights, values):
        outputs = compute(self, weights, values)
        scored.extend([len(outputs[0])] * any(name in values for name in group.plan.lowering.gate.layers))
        return outputs

    monkeypatch.setattr(Reference, "compute", counted)
    group.apply(3, 2, rows_delta(TABLE, [1000]))
    assert scored == []
    group.apply(4, 3, rows_delta(TABLE, [7, 8]))
    assert scored == [4, 4]  # in FP32 and in INT8, with the first and the last row


def test_warm_up_keys_that_come_and_go_are_judged_by_their_rows_in_each_version(serve):
    keys, table = np.arange(1000, 1096), np.concatenate([TABLE[:100], DROWNED[100:]])

    def start(known):
        rows = np.arange(100, 196) * known
        vocabulary = Vocabulary(("id",), "int64", np.append(keys[rows > 0], 7), np.append(rows[rows > 0], 7))
        given = {"examples": [{"id": rows}], "example_keys": (Packed.of({"id": keys}),)}
        return serve(with_weights(model(), table=table), vocabularies={"ids": vocabulary}, precision="int8", **given)

    old, without, known = start(False), start(False), start(True)
    assert (levels(without)[0], levels(known)[0]) == ("int8 by row", "fp32")
    arrival = {"ids": Keys(keys, np.arange(100, 196), keys[:0])}
    with pytest.raises(ReplanError, match="does not give"):
        old.apply(2, 1, Delta(keys=arrival))
    old.apply(2, 1, Delta(rows_delta(table, range(100, 196)).rows, keys=arrival))
    assert_agree(old, known, {"id": np.array([7])})
    old.apply(3, 2, Delta(keys={"ids": Keys(keys[:0], keys[:0], keys)}))
    assert_agree(old, without, {"id": np.array([7])})


def test_warm_up_ids_that_a_table_grows_to_hold_are_judged_from_then_on(serve):
    table, choices = np.concatenate([TABLE[:40], DROWNED[40:]]), {"precision": "int8", "examples": EXAMPLES}
    old = serve(with_weights(model(), table=table[:40]), **choices)
    fresh = serve(with_weights(model(), table=table), **choices)
    assert (levels(old)[0], levels(fresh)[0]) == ("int8 by row", "fp32")
    old.apply(2, 1, rows_delta(table, range(40, ROWS)))
    assert_agree(old, fresh)


def test_generated_requests_change_only_when_a_small_table_doubles(planned, serve):
    cases = {rows: planned(model(rows), precision="int8")[0].lowering.gate.cases for rows in (64, 127, 128, 1024, 5000)}
    assert cases[64] == cases[127] != cases[128] != cases[1024] == cases[5000]
    group = serve(model(64), precision="int8")
    group.apply(2, 1, rows_delta(TABLE[:127]))
    with pytest.raises(ReplanError, match="outgrown"):
        group.apply(3, 2, rows_delta(TABLE[:128]))


@pytest.mark.parametrize(
    ("choices", "worse", "reason"),
    [
        ({"table_precision": "int8"}, DROWNED, "other tables"),
        ({"table_precision": "fp16"}, DROWNED * np.float32(100), "FP16 cannot hold|kept table"),
        ({"precision": "fp16"}, DROWNED * np.float32(100), "other layers"),
    ],
)
def test_a_choice_that_is_part_of_the_plan_is_planned_again_in_both_directions(serve, choices, worse, reason):
    for before, after in ((TABLE, worse), (worse, TABLE)):
        with pytest.raises(ReplanError, match=reason):
            serve(with_weights(model(), table=before), **choices).apply(2, 1, rows_delta(after))


def test_the_range_that_fp16_allows_follows_the_weights(serve):
    start = ranker(width=16, hidden=64)
    weight = weights_of(start)["hidden.weight"]
    group = serve(start, precision="fp16", max_score_error=1)
    group.apply(2, 1, Delta(weights={"hidden.weight": -weight}))
    with pytest.raises(ReplanError, match="range of inputs"):
        group.apply(3, 2, Delta(weights={"hidden.weight": weight * 16}))


@needs_cases
@pytest.mark.parametrize("name", ["dlrm_bag_legacy", "torchfm_fused"])
def test_the_gate_follows_bags_and_packed_columns_through_a_row_delta(serve, name):
    case = Case(name)
    group = serve(case.path, shared_inputs=case.shared, examples=[case.inputs], precision="int8", max_score_error=1)
    old = read_export(case.path)
    tables = {table: old.array(table).copy() for table in group.plan.tables}
    group.apply(2, 1, Delta(weights=tables))
    for rows in tables.values():
        rows[::50] += 1
    group.apply(3, 2, Delta({n: Rows(np.arange(0, len(a), 50), a[::50], len(a)) for n, a in tables.items()}))
    wanted = reference(with_weights(onnx.load(case.path), **tables), case.inputs)
    (judged,) = group._history._precision._judged[group.newest].gate._scores[Choice()]
    assert_close(dict(zip(wanted, judged, strict=True)), wanted)
