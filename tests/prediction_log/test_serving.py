"""The log of a real server, and what is done with it afterwards."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from pyarrow import parquet

from freshrank import EmbeddedProcessor
from freshrank.config.server import ServerSettings
from freshrank.processor.processor import Processor
from freshrank_client import Client
from session_group.errors import SettingsError
from tests.api import models
from tests.api.calls import (
    STREAM_METHOD,
    TRANSPORTS,
    Scrape,
    channel,
    infer,
    infer_message,
    read_streamed,
    wait_until,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_from_log.py"
IDS = {"item_id": np.array([3, 9, 5])}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("logged")
    settings = {
        **dict.fromkeys(("ranker", "clicked"), f"prediction_log: {root}/log"),
        "sampled": f"prediction_log: {root}/log\nprediction_log_sample: 25%",
        "slow": f"prediction_log: {root}/log\nsessions: 2",
        "blocked": f"prediction_log: {root}/in-the-way/log",
        "unlogged": "",
    }
    models.write_repository(root / "models", **dict.fromkeys(settings, models.ranker()) | {"slow": models.slow(8)})
    for name, text in settings.items():
        (root / "models" / name / "config.yaml").write_text(f"{text}\nprediction_log_interval_s: 0.1")
    (root / "in-the-way").touch()
    return root


@pytest.fixture(scope="module")
def server(start, root):
    with start(root / "models", "--gateways=1") as running:
        yield running
        assert "Traceback" not in running.log()


def logged(server, root, model):
    def is_flushed():
        return not next(one for one in server.status() if one.name == model).prediction_log.pending_rows

    wait_until(is_flushed)
    return {row["request_id"]: row for row in parquet.read_table(root / "log" / model).to_pylist()}


def stream(server, messages):
    with channel(server) as opened:
        return [read_streamed(reply) for reply in opened.stream_stream(STREAM_METHOD)(iter(messages), timeout=60)]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_row_holds_what_was_sent_and_told_under_the_replys_id(server, root, transport):
    before = time.time()
    replies = [infer(server, transport, "ranker", IDS), infer(server, transport, "ranker", IDS, transport, top_k=2)]
    whole, best = (logged(server, root, "ranker")[reply.id] for reply in replies)
    assert (len(whole["request_id"]), best["request_id"]) == (32, transport)
    assert before - 1 < whole["time"].timestamp() < time.time()
    assert (whole["model"], whole["version"], whole["item_id"], best["item_id"]) == ("ranker", 1, [3, 9, 5], [3, 9, 5])
    assert [whole["score"], best["score"]] == [reply.outputs["score"].tolist() for reply in replies]
    assert (whole["top_k_positions"], best["top_k_positions"]) == (None, [1, 2])


def test_failures_benchmarks_and_other_models_are_not_logged(server, root):
    assert infer(server, "grpc", "ranker", {"item_id": [100]}, "failed").code == "INVALID_ARGUMENT"
    assert infer(server, "grpc", "ranker", IDS, "measured", traffic="benchmark").code == "OK"
    assert infer(server, "grpc", "ranker", IDS, "live").code == "OK"
    assert infer(server, "grpc", "unlogged", IDS).id == ""
    rows = logged(server, root, "ranker")
    assert rows.keys() & {"failed", "measured", "live"} == {"live"}
    assert Scrape(server).total("freshrank_prediction_log_rows_total", model="ranker") == len(rows)


def test_a_stream_without_ids_keeps_its_order_although_its_replies_have_them(server):
    sizes = [1000, 1, 1, 1000, 1]
    replies = stream(server, [infer_message("slow", {"x": np.ones((size, 1), np.float32)}) for size in sizes])
    assert [len(reply.outputs["y"]) for reply in replies] == sizes
    assert len({reply.id for reply in replies} - {""}) == len(sizes)


def test_a_sample_is_logged_and_every_reply_has_an_id(server, root):
    ids = {reply.id for reply in stream(server, [infer_message("sampled", IDS)] * 800)}
    rows = logged(server, root, "sampled")
    assert len(ids) == 800 and rows.keys() <= ids
    assert 120 < len(rows) < 280  # over six standard deviations from 200


def test_a_store_that_fails_fails_no_request(server):
    assert [infer(server, "grpc", "blocked", IDS).code for _ in range(3)] == ["OK"] * 3
    wait_until(lambda: Scrape(server).total("freshrank_prediction_log_dropped_rows_total", cause="store") == 3)
    wait_until(lambda: "rows of the prediction log are dropped" in server.log())


def test_the_example_learns_from_the_log_and_clicks(server, root, tmp_path):
    random, clicks = np.random.default_rng(0), ["request_id,item_id"]
    candidates = [random.choice(20, 8, replace=False) for _ in range(200)]
    replies = stream(server, [infer_message("clicked", {"item_id": items}, top_k=6) for items in candidates])
    for items, reply in zip(candidates, replies, strict=True):
        shown = items[reply.outputs["top_k_positions"]]
        clicks += [f"{reply.id},{item}" for item in shown if random.random() < (0.8 if item in (7, 12) else 0.05)]
    (tmp_path / "clicks.csv").write_text("\n".join(clicks))
    logged(server, root, "clicked")
    command = [sys.executable, EXAMPLE, root / "log/clicked", tmp_path / "clicks.csv", tmp_path / "next.onnx"]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert f"1200 impressions with {len(clicks) - 1} clicks" in said
    logits = onnx.numpy_helper.to_array(onnx.load(tmp_path / "next.onnx").graph.initializer[0])
    assert set(logits.ravel().argsort()[-2:]) == {7, 12}


def test_the_log_is_the_warm_up_of_the_next_model(server, root, tmp_path):
    stream(server, [infer_message("ranker", IDS)] * 3)
    logged(server, root, "ranker")
    models.write_repository(tmp_path, ranker=models.ranker())
    shutil.copytree(root / "log/ranker", tmp_path / "ranker/yesterday")
    (tmp_path / "ranker/config.yaml").write_text("warmup_file: yesterday")
    with EmbeddedProcessor(tmp_path, device="cpu") as processor:
        assert np.allclose(processor.predict("ranker", IDS)["score"], models.scores(IDS["item_id"]))


@pytest.mark.full
def test_bench_and_the_accuracy_gate_take_the_log_and_bench_adds_nothing_to_it(server, root, start):
    random = np.random.default_rng(0)
    stream(server, [infer_message("ranker", {"item_id": random.integers(0, 100, 16)}) for _ in range(64)])
    count, folder = len(logged(server, root, "ranker")), root / "models/ranker"
    command = ["bench", folder, f"--requests={root}/log/ranker", "--duration=0.5", "--warmup=0", "--qps=50", "--json"]
    done = subprocess.run([sys.executable, "-m", "freshrank", *command], capture_output=True, text=True)
    assert json.loads(done.stdout)["samples"]["count"] == count, done.stderr
    assert len(logged(server, root, "ranker")) == count

    file = max((root / "log/ranker").rglob("*.parquet"), key=lambda path: path.stat().st_size)
    with start(folder, overrides=["table_precision=fp16", f"warmup_file={file}"]) as gated:
        assert "in low precision it" in gated.log()


def test_sigterm_writes_what_is_waiting(start, tmp_path):
    repository = models.write_repository(tmp_path / "models", ranker=models.ranker())
    overrides = [f"prediction_log={tmp_path}/log", "prediction_log_interval_s=3600"]
    with start(repository, "--gateways=0", "--drain-delay-s=0", overrides=overrides) as server:
        with Client(server.grpc) as client:
            for _ in range(5):
                client.predict("ranker", IDS)
        assert not (tmp_path / "log").exists()
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert parquet.read_table(tmp_path / "log")["item_id"].to_pylist() == [[3, 9, 5]] * 5


@pytest.mark.parametrize(
    ("place", "problem"),
    [("gs://bucket", "neither a folder nor an s3:// URL"), (__file__, "is a file; name a folder")],
)
def test_a_place_that_can_never_be_written_is_refused_at_the_start(tmp_path, place, problem):
    with pytest.raises(SettingsError, match=f"setting prediction_log: .*{problem}"):
        Processor(str(tmp_path), ServerSettings.from_flags(device="cpu"), [f"prediction_log={place}"])


def test_without_pyarrow_the_error_names_the_extra(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("freshrank.prediction_log.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SettingsError, match=r"prediction_log needs pyarrow.*`parquet` extra"):
        Processor(str(tmp_path), ServerSettings.from_flags(device="cpu"), [f"prediction_log={tmp_path}"])
