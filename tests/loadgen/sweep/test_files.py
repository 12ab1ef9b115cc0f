"""Sweep files going in, and config.yaml coming out."""

import json

import pytest

from freshrank.config.model import parse_config
from freshrank.loadgen.sweep.config_text import with_values
from freshrank.loadgen.sweep.grid import model_settings_of, points_of, read_axes, read_sweep_file
from session_group.errors import SettingsError

CLEAN = "sessions: [1, 2]\nbatch_size: [64]\nprecision: [fp32, int8]\ncandidates: [8, 4-16]\nlatency_ms: 20\n"
AXES = {"sessions": [1, 2], "max_batch_rows": [64], "precision": ["fp32", "int8"], "candidates": ["8", "4-16"]}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        json.dumps(AXES | {"latency_ms": 20}, indent="\t").encode(),
        b"Sessions: 1, 2, 2\nBatch Size: 64\nprecision:\n\t- FP32\n\t- INT8\ncandidates: 8; 4-16\nlatency-ms: 20ms",
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, data):
    (path := tmp_path / "grid").write_bytes(data)
    assert read_sweep_file(path) == (AXES, {"latency_ms": 20})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sesions: [1]", 'did you mean "sessions"'),
        ("sessions: []", "has 0 values"),
        ("sessions: [0]", "setting sessions"),
        ("sessions: [yes]", "has the value true"),
        ("precision: [fp17]", "setting precision"),
        ("batch_size: 256, 1,024", 'write "1,024" without one'),
        ("batch_size: [256, 1,024]", 'write "1,024" without one'),
        ("gpus: [-1]", "how many GPUs"),
        ("qps: [fast]", "it must be a number"),
        ("candidates: [9-3]", "write a count"),
        ("batch_size: 1\nmax_batch_rows: 2", "two names"),
        ("duration: soon", "it must be a number"),
        ("latency_ms:", "has no value"),
        ("- 1", "key: value"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (path := tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_sweep_file(path)


def test_a_grid_is_bounded():
    with pytest.raises(SettingsError, match="1600 points, over the limit"):
        points_of(read_axes({"sessions": list(range(1, 41)), "batch_size": list(range(1, 41))}))


def test_gpus_is_a_count():
    assert model_settings_of({"gpus": 2, "qps": 5}) == {"gpus": [0, 1], "backend": "auto"}
    assert model_settings_of({"gpus": 0}) == {"gpus": [], "backend": "cpu"}
    with pytest.raises(SettingsError, match="cannot run on 0 GPUs"):
        model_settings_of({"gpus": 0, "backend": "cuda"})


@pytest.mark.parametrize(
    ("text", "comments"),
    [
        (
            "# why\r\nGPUs:\r\n  - 0\r\n  - 1\r\n# and why\r\nlabel: y  # ours\r\nsessions: 9",
            ["why", "and why", "ours"],
        ),
        ('{"gpus": [0], "label": "y"}', []),
        ("---\n  label: y\n  sessions: 9\n...\n", []),
    ],
)
def test_new_values_leave_the_other_settings(text, comments):
    changed = with_values(text, {"sessions": 2, "gpus": []})
    assert parse_config(changed.encode(), "") == {"label": "y", "sessions": 2, "gpus": []}
    assert all(f"# {comment}\n" in changed for comment in comments)
