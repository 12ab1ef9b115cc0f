import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from freshrank import FreshrankError
from freshrank.cli import app
from tests.checkpoints.models import assert_holds, ranker, ranker_weights, state


def text(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def result(*arguments):
    return json.loads(text(*arguments, "--json"))


def test_publish_rollback_compact_and_history(folder, export, weights, tmp_path):
    later = ranker(tmp_path / "next.onnx", ranker_weights(1))
    assert result("publish", export, "--to", folder) == {"version": 1, "kind": "full"}
    assert result("publish", later, "--to", folder) == {"version": 2, "kind": "delta"}
    assert result("rollback", folder, "--to", 1) == {"version": 3, "kind": "rollback", "parent": 1}
    assert_holds(folder, weights)
    assert text("publish", later, "--to", folder, "--parent", 1) == "published version 4 (delta)\n"
    assert result("publish", later, "--to", folder, "--full") == {"version": 5, "kind": "full"}
    (folder / "6.safetensors").write_text("oops")
    history = result("history", folder)
    assert [(each["kind"], each["parent"], each["rows"]) for each in history] == [
        *(("full", None, 0), ("delta", 1, 22), ("rollback", 1, 0)),
        *(("delta", 1, 22), ("full", 4, 0), ("damaged", None, 0)),
    ]
    assert history[1]["bytes"] == (folder / "2.safetensors").stat().st_size
    assert [line.split()[3] for line in text("history", folder).splitlines()[1:]] == [each["kind"] for each in history]
    assert result("compact", folder, "--keep", 2, "--no-guards") == {"snapshots": [], "pruned": [1, 2, 3, 4]}
    with pytest.raises(FreshrankError, match=r"version 1 is not in .* versions 5 to 6"):
        text("rollback", folder, "--to", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "npz"])
def test_keys_come_from_a_file(folder, export, tmp_path, encoding):
    keys, path = {"item_id": ["007", "é"], "user_id": [2**53 + 1]}, tmp_path / "keys.npz"
    if encoding == "npz":
        np.savez(path, **keys)
    else:
        (path := tmp_path / "keys.json").write_text(json.dumps(keys, ensure_ascii=False, indent=1), encoding)
    text("publish", export, "--to", folder, "--keys", path)
    assert state(folder)[1] == {"item_id": {"007": 0, "é": 1}, "user_id": {2**53 + 1: 0}}
    text("publish", export, "--to", folder, "--no-keys")
    assert state(folder)[1] == {}


@pytest.mark.parametrize(
    ("content", "cause"),
    [("a\nb\n", "not a JSON"), ("[1, 2]", "each input"), ('{"item_id": {"a": 1, "a": 2}}', "more than once")],
)
def test_a_bad_keys_file_is_explained(folder, export, tmp_path, content, cause):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(FreshrankError, match=cause):
        text("publish", export, "--to", folder, "--keys", tmp_path / "keys")


def test_a_damaged_archive_of_keys_is_explained(folder, export, tmp_path):
    np.savez_compressed(path := tmp_path / "keys.npz", item_id=np.arange(5000))
    data = path.read_bytes()
    path.write_bytes(data[:70] + b"\xff" * 40 + data[110:])
    with pytest.raises(FreshrankError, match="not a JSON or"):
        text("publish", export, "--to", folder, "--keys", path)


def test_a_failure_is_one_line_and_a_non_zero_exit(folder, export):
    export.write_bytes(export.read_bytes()[:200])
    command = [sys.executable, "-m", "freshrank", "publish", export, "--to", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "not a whole ONNX model" in done.stderr
