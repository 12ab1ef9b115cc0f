"""A keyed history that callers pad."""

import numpy as np
import pytest
from onnx import TensorProto

from freshrank import Publisher
from freshrank.config.model import ModelSettings, parse_overrides
from session_group.errors import UnknownIdError
from tests.support.models import Net, assert_close, reference


def masked_mean(padding):
    net = Net()
    history, one = net.input("history", np.int64, "batch", "length"), net.constant([1])
    mask = net.Cast(net.Not(net.Equal(history, net.constant(padding))), to=TensorProto.FLOAT)
    rows = net.Mul(net.Gather(net.weight("table", 6, 4), history), net.Unsqueeze(mask, net.constant([2])))
    count = net.Max(net.ReduceSum(mask, one), net.constant(1, np.float32))
    return net.model(y=net.Div(net.ReduceSum(rows, one, keepdims=0), count))


@pytest.mark.parametrize(
    ("keys", "config", "padding"),
    [
        (["", "a", "b", "new"], 'padding_key: ""', 0),
        (["<PAD>", "a", "b", "new"], "padding_key: {hist*: <PAD>}\npadding_row: -1", -1),
        ([-1, 7, 8, 9], "padding_key: {history: -1}", 0),
    ],
)
def test_padding_is_masked_and_is_not_an_unknown_key(serve, folder, export, keys, config, padding):
    model, (pad, a, b, unknown) = masked_mean(padding), keys
    (publisher := Publisher(folder)).publish(export(model), keys={"history": [None, None, a, b, None, None]})
    (folder / "config.yaml").write_text(config)
    strict, lenient = serve(folder), serve(folder, "unknown_ids=default", "default_row=1")
    padded = {"history": np.array([[a, b, pad], [pad, pad, pad]])}
    wanted = reference(model, {"history": np.array([[2, 3, padding], [padding] * 3])})
    assert_close(strict.ask(padded), wanted)
    assert not strict.status().unknown_ids

    mixed = {"history": np.array([[a, unknown, pad]])}
    with pytest.raises(UnknownIdError, match=f"{unknown}.*padding_key"):
        strict.ask(mixed)
    assert_close(lenient.ask(mixed), reference(model, {"history": np.array([[2, 1, padding]])}))
    assert lenient.status().unknown_ids == {"history": 1}

    if not padding:  # a trainer may publish a row for it by mistake
        strict.reach(publisher.update(rows={"table": ([pad], np.ones((1, 4), np.float32))}))
        assert_close(strict.ask(padded), wanted)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("padding_key: {history: 0}", 'input "history" has string keys, and 0 is not one'),
        ("padding_key: {histroy: x}", 'no keyed input matches "histroy"'),
        ("padding_key: x\npadding_row: 6", 'padding_row: row 6 is outside table "table"'),
    ],
)
def test_padding_that_cannot_work_is_refused(serve, folder, export, config, message):
    Publisher(folder).publish(export(masked_mean(0)), keys={"history": [None, "a"]})
    (folder / "config.yaml").write_text(config)
    assert message in str(serve(folder).status()).replace("\\'", "'")


def test_a_padding_key_is_taken_as_it_is_written():
    flags = ["padding_key.history=<No Item>", 'padding_key.tags=""', "padding_key.shops=-1"]
    assert ModelSettings.of(parse_overrides(flags)).padding_key == {"history": "<No Item>", "tags": "", "shops": -1}
