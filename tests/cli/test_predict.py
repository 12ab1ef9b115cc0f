import csv
import io
import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from typer.testing import CliRunner

from freshrank.cli import app
from session_group.errors import FreshrankError
from tests.api import models

BIG = 2**53 + 1


@pytest.fixture(scope="module")
def server(start, tmp_path_factory):
    repository = models.write_repository(
        tmp_path_factory.mktemp("models"),
        echo=models.echo(id=(TensorProto.INT64,), x=(TensorProto.FLOAT, 2), tag=(TensorProto.STRING,)),
        lists=models.echo(id=(TensorProto.INT64,), history=(TensorProto.INT64, "length")),
        ranker=models.ranker(),
    )
    with start(repository) as running:
        yield running


@pytest.fixture
def predict(server, tmp_path):
    def run(model, text, *flags):
        (tmp_path / "requests").write_bytes(text.encode())
        arguments = ["predict", model, str(tmp_path / "requests"), "--target", server.grpc, *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


@pytest.mark.parametrize(
    "text",
    [
        f"id,x_0,x_1,tag\n{BIG},0.1,2,007\n4,-1.5,3,=1+1\n",
        f"\ufeffTag;ID;x_0;x_1;label\r\n007;{BIG};0,1;2;1\r\n=1+1;4;-1,5;3;0\r\n\r\n",
        json.dumps({"id": [BIG, 4], "x": [[0.1, 2], [-1.5, 3]], "tag": ["007", "=1+1"]}),
        json.dumps([{"id": BIG, "x": [0.1, 2], "tag": "007"}, {"id": 4, "x": [-1.5, 3], "tag": "=1+1"}]),
    ],
    ids=["csv", "spreadsheet", "columns", "records"],
)
def test_rows_come_back_in_order_with_exact_ids_and_text_as_text(predict, text):
    assert predict("echo", text).splitlines() == [
        "row,request,version,id_out,x_out_0,x_out_1,tag_out",
        f"1,1,1,{BIG},0.1,2.0,007",
        "2,1,1,4,-1.5,3.0,'=1+1",
    ]


def test_a_long_table_is_sent_in_batches(predict):
    text = "item_id\n" + "\n".join(map(str, range(100)))
    rows = list(csv.DictReader(io.StringIO(predict("ranker", text, "--batch-rows=30"))))
    assert [(int(row["row"]), int(row["request"])) for row in rows] == [(n + 1, n // 30 + 1) for n in range(100)]
    np.testing.assert_allclose([float(row["score"]) for row in rows], models.scores(range(100))[:, 0], rtol=1e-6)


def test_lists_of_several_lengths_are_sent_and_need_json_only_if_they_come_back(predict):
    text = 'id,history\n1,"[5, 6]"\n2,7\n'
    answers = [json.loads(line) for line in predict("lists", text, "--json").splitlines()]
    assert [answer["outputs"]["history_out"] for answer in answers] == [[[5, 6]], [[7]]]
    assert predict("lists", text, "--output=id_out").splitlines()[1:] == ["1,1,1,1", "2,2,1,2"]
    with pytest.raises(FreshrankError, match="--json"):
        predict("lists", text)


@pytest.mark.parametrize(
    ("model", "text", "cause"),
    [
        ("ranker", "item_id\n1\nseven\n", 'line 3, column "item_id"'),
        ("ranker", "item\n1\n", 'no column "item_id"'),
        ("ranker", "", "no request"),
        ("ranker", "item_id\n5000\n", "request 1 of 1: .*5000"),
        ("rankr", "item_id\n1\n", "ranker"),
    ],
)
def test_a_mistake_is_named(predict, model, text, cause):
    with pytest.raises(FreshrankError, match=cause):
        predict(model, text)


def test_a_token_given_in_place_of_its_file_is_not_shown(predict):
    with pytest.raises(FreshrankError, match=r"--token-file.*No such file") as raised:
        predict("ranker", "item_id\n1\n", "--token-file=a-secret")
    assert "a-secret" not in str(raised.value)


def test_an_empty_token_variable_means_no_token(predict, monkeypatch):
    monkeypatch.setenv("FRESHRANK_TOKEN", "")
    assert len(predict("ranker", "item_id\n1\n").splitlines()) == 2


def test_it_works_in_a_pipe_and_fails_with_one_line(server):
    command = [sys.executable, "-m", "freshrank", "predict", "ranker", "-", "--json", "--target"]
    answer = json.loads(subprocess.check_output([*command, server.grpc], input=b'{"item_id": [3]}'))
    np.testing.assert_allclose(answer["outputs"]["score"], models.scores([3]), rtol=1e-6)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{ours.getsockname()[1]}"
        failed = subprocess.run([*command, target], input="", capture_output=True, text=True)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
    assert failed.stderr.startswith(f"error: cannot connect to {target}: nothing")
