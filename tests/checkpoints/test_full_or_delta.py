"""An export is a delta however its control flow is ordered, and a full version says why it is one."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from freshrank import Publisher
from freshrank.cli import app
from tests.checkpoints.models import kind, ranker, ranker_weights, run, scores
from tests.checkpoints.test_commands import result, text

REQUEST = {"x": np.array([1, 2], np.float32)}
LOOP = """
<ir_version: 9, opset_import: ["": 17]>
model (float[2] x) => (float[2] score) <float[2] w = {{{w}, 3}}, int64 count = {{3}}, bool go = {{1}}> {{
    {outputs} = Loop(count, go, {starts}) <body = body (int64 step, bool on, {inputs}) => (bool still, {results}) {{
        still = Identity(on)
        {branches} = If(on) <
            then_branch = yes () => ({yes}) {{ p = Add(a, b)  q = Mul(b, w) }},
            else_branch = no () => ({no}) {{ r = Neg(a)  s = Neg(b) }}
        >
        c = Identity(e)
        d = Identity(f)
    }}>
    score = Sub(first, second)
}}
"""
LOOP_PARTS = {"outputs": "first, second", "starts": "x, w", "inputs": "float[2] a, float[2] b"}
LOOP_PARTS["results"] = "float[2] c, float[2] d"
IF_PARTS = {"branches": "e, f", "yes": "float[2] p, float[2] q", "no": "float[2] r, float[2] s"}


def looping(path, w, swapped=()):
    parts = {
        name: ", ".join(part.split(", ")[:: -1 if name in swapped else 1])
        for name, part in (LOOP_PARTS | IF_PARTS).items()
    }
    onnx.save(onnx.parser.parse_model(LOOP.format(w=w, **parts)), path)
    return path


@pytest.mark.parametrize(
    ("swapped", "wanted"),
    [
        *((parts, "delta") for parts in ([*LOOP_PARTS], [*IF_PARTS], [*LOOP_PARTS, *IF_PARTS])),
        *(([part], "full") for part in LOOP_PARTS | IF_PARTS),
        *(([other for other in LOOP_PARTS if other != part], "full") for part in LOOP_PARTS),
    ],
    ids=str,
)
def test_a_loops_variables_and_an_ifs_results_may_come_in_any_order(folder, tmp_path, swapped, wanted):
    (publisher := Publisher(folder)).publish(looping(tmp_path / "a.onnx", 2))
    later = looping(tmp_path / "b.onnx", 5, swapped)
    assert kind(folder, publisher.publish(later)) == wanted
    np.testing.assert_equal(scores(folder, request=REQUEST), run(later, REQUEST))


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        ({"last": "Tanh"}, [], 'the graph changed, at value "score" ("Tanh")'),
        ({"weights": ranker_weights(items=7)}, [], '"item" changed from float32 [8, 4] to float32 [7, 4]'),
        ({}, ["--keys", "keys.json"], "other inputs are keyed, or by another type of key"),
        ({}, ["--full"], "a full version was asked for"),
    ],
)
def test_publish_and_history_say_why_a_version_is_full(publisher, folder, tmp_path, monkeypatch, change, flags, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.json").write_text('{"user_id": [5]}')
    export = ranker("next.onnx", **change)
    done = CliRunner().invoke(app, ["publish", export, "--to", str(folder), "--json", *flags], catch_exceptions=False)
    assert done.stderr == f"version 2 of {folder} is full: {reason}\n"
    assert json.loads(done.stdout).get("reason") == (None if "--full" in flags else reason)
    assert [entry["reason"] for entry in result("history", folder)] == ["it is the first version", reason]
    assert text("history", folder).endswith(f"{reason}\n")


def test_a_trainer_is_warned_of_a_full_version_that_it_did_not_ask_for(publisher, folder, export, caplog):
    publisher.publish(export, full=True)
    (folder / "2.safetensors").write_text("oops")
    publisher.publish(export)
    (warning,) = caplog.messages
    assert f"version 3 of {folder} is full: version 2 cannot be read" in warning
