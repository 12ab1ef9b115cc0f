"""Model settings as people write them, and `inspect`, which shows their effect."""

import json
import subprocess
import sys

import numpy as np
import pytest

from freshrank.config.model import ModelSettings, parse_config, parse_overrides
from session_group.backends.cpu.instruction_sets import best_instruction_set
from session_group.errors import SettingsError
from tests.support.models import ranker, ranking_request, save

CLEAN = "shared_inputs: [user_*]\ngpus: [1]\nlatency_target_ms: 50\nselection: round_robin\ncpusets: [[0, 1], [2]]\n"


def settings(text, encoding="utf-8"):
    return ModelSettings.of(parse_config(text.encode(encoding), "config.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_case_line_ends_units_and_lone_values(encoding):
    loose = "Shared-Inputs: user_*\r\nGPUS: 1\r\nlatency_target_ms: 0.05 S\r\nselection: RR\r\ncpusets: 0-1;2\r\n"
    assert settings(loose, encoding) == settings(CLEAN)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("shared_inputs=*_id, hist_*", ("*_id", "hist_*")),
        ("shared_inputs=[*_id]", ("*_id",)),
        ("shared_inputs=x[:, 0:5],age", ("x[:, 0:5]", "age")),
        ('shared_inputs=["x[:, [0, 3]]"]', ("x[:, [0, 3]]",)),
        ("shared_inputs=x[:, [0, 3]],age", ("x[:, [0, 3]]", "age")),
        ("memory_budget_bytes=1.5GiB", 3 * 2**29),
        ("unknown_ids.item_id=Zeros", {"item_id": "zeros"}),
        ("precision=INT8", "int8"),
        ("cpusets=0,2", ((0, 2),)),
        ("latency_target_ms=5e-2s", 50),
        ("label=2024-13-45", "2024-13-45"),
    ],
)
def test_set_flags(flag, value):
    assert getattr(ModelSettings.of(parse_overrides([flag])), flag.partition("=")[0].partition(".")[0]) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sesions: 2", 'did you mean "sessions"'),
        ("sessions: 0", "setting sessions"),
        ("sessions: 1\nsessions: 2", "repeats the key"),
        ("shared_inputs: *_id", "put quotes"),
        ("max-queue-s: 1\nmax_queue_s: 2", "more than once"),
        ("label: 2024-13-45", "is not YAML"),
        ("batching: !!bool maybe", "is not YAML"),
        ("- sessions", "key: value"),
        ("latency_target_ms: soon", "such as 50ms"),
        ("cpusets: 3-1", "rising ranges"),
        ("precision: fp16\nbackend: cpu", "needs a GPU"),
        ("precision: int8\nbackend: cuda", "runs on the CPU"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(SettingsError, match=message):
        settings(text)


def inspect(*arguments):
    command = [sys.executable, "-m", "freshrank", "inspect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("setting", ["pad_inputs={histroy: 0}", "unknown_ids={histroy: zeros}"])
def test_inspect_refuses_a_setting_for_an_input_that_is_not_there(tmp_path, setting):
    path = save(ranker(), tmp_path / "ctr.onnx")
    done = inspect(path, "--set", setting)
    assert (done.returncode, 'did you mean "history"' in done.stderr) == (1, True), done.stderr
    assert inspect(path, "--set", setting.replace("histroy", "history")).returncode == 0


def test_inspect_refuses_a_default_row_that_is_not_there(tmp_path):
    done = inspect(
        save(ranker(), tmp_path / "ctr.onnx"), "--set=unknown_ids=default", "--set=default_row={history: 80}"
    )
    assert (done.returncode, 'row 80 is outside table "item"' in done.stderr) == (1, True), done.stderr


def test_inspect_reports_tables_sharing_precision_and_placement(tmp_path):
    save(ranker(width=16, hidden=64), tmp_path / "ctr" / "1" / "model.onnx")
    np.savez(tmp_path / "ctr" / "warmup.npz", **ranking_request())
    (tmp_path / "ctr" / "config.yaml").write_text("sessions: 3\nprecision: int8\nmax_score_error: 0.05\n")
    report = json.loads(inspect(tmp_path, "--json").stdout)
    assert (report["model"], report["batchable"], report["shared"]) == ("ctr", True, ["user_id", "history"])
    assert {table["name"]: table["tier"] for table in report["tables"] if table["lifted"]} == {
        "user": "ram",
        "item": "ram",
    }
    assert report["sharing"]["multiplies_per_candidate"] == 17 * 64 + 64
    assert "int8 by row" in report["precision"]["layers"].values()
    assert len(report["placement"]["sessions"]) == 3
    if instructions := best_instruction_set():
        assert report["precision"]["fused_layers"] == list(report["precision"]["layers"])
        assert inspect(tmp_path).stdout.count(f"fused for {instructions.name}") == 3
    assert "Tables: 2 of 2 lifted" in inspect(tmp_path / "ctr").stdout


@pytest.mark.full
def test_inspect_sweeps_what_a_killed_run_left_and_is_silent_about_a_missing_driver(tmp_path, monkeypatch):
    (left := tmp_path / "tmp" / "freshrank-scratch-killed" / "original").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    text = inspect(save(ranker(), tmp_path / "model.onnx"), "--set", "max_batch_rows=1").stdout
    assert not left.parent.exists()
    assert "up to 1 row a batch" in text
    assert "no NVIDIA driver" not in text


def test_inspect_names_what_is_wrong(tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    result = inspect(tmp_path / "model.onnx")
    assert (result.returncode, "not a whole ONNX model" in result.stderr, "Traceback" in result.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("hidden", "flags", "rows"), [(16, (), 1024), (2**14, (), 128), (2**14, ("--set", "max_batch_rows=512"), 512)]
)
@pytest.mark.full
def test_a_wide_model_gets_smaller_batches_unless_they_are_set(tmp_path, hidden, flags, rows):
    path = save(ranker(hidden=hidden), tmp_path / "model.onnx")
    assert f"up to {rows} rows a batch" in inspect(path, "--set", "threads=1", "--set", "backend=cpu", *flags).stdout
