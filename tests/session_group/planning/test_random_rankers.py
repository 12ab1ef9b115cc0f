"""Whatever a ranker does, each request gets what plain ONNX Runtime gives for that request alone.

For a longer run, choose the seeds: `FRESHRANK_RANKER_SEEDS=1000:6000 pytest -m full THIS_FILE`.
"""

import os

import numpy as np
import pytest
from onnx import ModelProto, ValueInfoProto

from session_group.delta import Delta
from session_group.errors import InvalidRequestError
from session_group.graph.export import read_export
from session_group.graph.graph import Graph
from session_group.graph.independence.proof import prove
from tests.session_group.holding import held
from tests.session_group.planning.random_rankers import USER, RandomRanker, random_request
from tests.support.calls import send
from tests.support.models import assert_close, reference, save, weights_of, with_weights

QUICK = range(40)
LONG = range(*map(int, os.environ.get("FRESHRANK_RANKER_SEEDS", "40:400").split(":")))


def mixed_requests(random):
    """Lists of several sizes for each pair of lengths, since only requests with equal lengths share a batch."""
    empty = random.permutation([0, random.choice([0, 0, 1, 4])])
    for lengths in ((5, 5), (int(random.choice([1, 2, 10])),) * 2, random.choice([1, 2, 4, 5], 2), empty):
        for rows in (1, *random.choice([2, 3, 4, 5, 7, 23], 2)):
            yield random_request(random, rows, *lengths, users=random.choice([1, rows]))


def plain_answer(model, request, min_rows):
    """None if it is refused."""
    padded = min_rows > len(request["item_id"])
    try:
        answer = reference(model, {name: np.repeat(array, 1 + padded, 0) for name, array in request.items()})
    except Exception:
        return None
    return {name: array[:1] for name, array in answer.items()} if padded else answer


def allowed_answers(model, request, plan):
    """With None for a refusal. An empty value needs a second look, at a graph that gives every value."""
    answer = plain_answer(model, request, plan.min_rows)
    is_full = all(array.size for array in request.values())
    opened = ModelProto.FromString(model.SerializeToString())
    nodes = [node for node in opened.graph.node if node.output[0] not in ("score", "extra")]
    opened.graph.output.extend(ValueInfoProto(name=node.output[0]) for node in nodes)
    rows = max(plan.min_rows, len(request["item_id"]))
    whole = {name: np.resize(array, (rows, *array.shape[1:])) for name, array in request.items()}
    if (values := plain_answer(opened, whole, 1)) is None:
        # ONNX Runtime answers, if at all, only by fusing away the node that refuses.
        return [answer] if is_full else [answer, None]
    values |= whole | weights_of(model)
    concats = (node for node in nodes if node.op_type == "Concat")
    if any(values[node.output[0]].size > sum(values[name].size for name in node.input) for node in concats):
        return [None]  # the rest of that result is whatever the memory held
    # A Reshape reads a length of 0 as "keep this size", so it can pass a request that lacks a length which it needs.
    return [answer] if is_full or all(has_length(request, length) for length in plan.lengths) else [answer, None]


def has_length(request, length):
    def size(axis):
        return axis if isinstance(axis, int) else request[axis.input].shape[axis.number]

    return size(length.axis) == size(length.equals)


def submitted(group, request):
    try:
        return send(group.submit, request)
    except InvalidRequestError:
        return None


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.full) for seed in LONG)])
def test_lists_sent_together_get_the_answers_that_they_get_alone(serve, seed):
    ranker = RandomRanker(seed)
    random, trained = ranker.random, weights_of(ranker.model)
    trained = {name: array for name, array in trained.items() if array.ndim and array.dtype == np.float32}
    # Weights near zero, as before training, hide from samples most of what a model does.
    untrained = with_weights(ranker.model, **{name: array * np.float32(1e-6) for name, array in trained.items()})
    group = serve(untrained, shared_inputs=USER, sessions=1, max_batch_rows=16, max_queue_s=60)
    assert "alone and together" not in (group.plan.unbatched or ""), "the samples contradict the proof"
    assert group.plan.unbatched or not group.plan.notes, "the samples contradict a rewrite"

    for model in (untrained, ranker.model):
        if model is ranker.model:
            used = {*group.plan.tables, *group.plan.dense_sources()}
            group.apply(2, 1, Delta(weights={name: array for name, array in trained.items() if name in used}))
        requests = list(mixed_requests(random))
        with held(group, ranker.request):
            answers = [submitted(group, request) for request in requests]
        for request, answer in zip(requests, answers, strict=True):
            allowed = allowed_answers(model, request, group.plan)
            if answer is None or isinstance(answer.exception(60), InvalidRequestError):
                assert None in allowed
            else:
                assert allowed[0] is not None
                assert_close(answer.result(), allowed[0], 1e-4)


def test_the_rankers_are_of_both_kinds(tmp_path):
    paths = (save(RandomRanker(seed).model, tmp_path / f"{seed}.onnx") for seed in QUICK)
    proven = sum(prove(Graph.of(read_export(path)).pruned()).obstacle is None for path in paths)
    assert len(QUICK) / 3 <= proven <= len(QUICK) * 2 / 3
