"""Dependence between rows that ordinary samples do not show."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.session_group.holding import held
from tests.support.calls import send
from tests.support.models import Net, assert_close, reference


@pytest.mark.parametrize("use", ["trims", "divides"])
def test_a_model_that_uses_the_longest_history_in_the_batch_is_not_batched(serve, use):
    net = Net()
    history, zero, one = net.input("history", np.int64, "batch", 6), net.constant([0]), net.constant([1])
    lengths = net.ReduceSum(net.Cast(net.Greater(history, zero), to=TensorProto.INT64), one, keepdims=0)
    longest, table = net.ReduceMax(lengths), net.weight("table", 5000, 4)
    if use == "trims":
        y = net.ReduceMean(net.Gather(table, net.Slice(history, zero, longest, one)), axes=[1], keepdims=0)
    else:
        y = net.Div(net.ReduceSum(net.Gather(table, history), one, keepdims=0), net.Cast(longest, to=TensorProto.FLOAT))
    group = serve(model := net.model(y=y), sessions=1, max_queue_s=30)
    requests = [{"history": np.array([ids])} for ids in ([4, 9, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6])]
    with held(group, requests[1]):
        answers = [send(group.submit, request) for request in requests]
    for request, answer in zip(requests, answers, strict=True):
        assert_close(answer.result(), reference(model, request))
    assert "ReduceMax" in group.plan.unbatched
