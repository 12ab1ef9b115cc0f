import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from session_group.graph.export import mark_external
from tests.checkpoints.models import opened, run, save

ROWS, WIDTH = 8_400_000, 64  # over the 2 GiB that a protobuf can hold
WORK = """
import json, os, pathlib, re, sys, freshrank
from freshrank.checkpoints.publishing.compaction import compact
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store

folder, export = sys.argv[1:]
publisher = freshrank.Publisher(folder)
publisher.publish(export)
with open(export + ".bin", "rb+") as file:
    file.seek(-4, os.SEEK_END)
    file.write(bytes([0, 0, 128, 63]))
publisher.publish(export)
publisher.update({"table": ([8_400_000], [[2] * 64])})
kinds = [ModelFolder(open_store(folder)).read_commit(version).kind for version in (1, 2, 3)]
compact(ModelFolder(open_store(folder)), keep=1)
print(json.dumps([kinds, int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])]))
"""


@pytest.mark.full
def test_a_table_over_2_gib_is_published_and_compacted_in_bounded_memory(tmp_path, folder, request):
    if shutil.disk_usage(tmp_path).free < 5 * 2**30:
        pytest.skip("needs 5 GiB of free disk")
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    path = save(tmp_path / "big.onnx", [helper.make_node("Gather", ["table", "id"], ["score"])], ["id"], {})
    model = onnx.load(path)
    table = model.graph.initializer.add(name="table", dims=[ROWS, WIDTH], data_type=TensorProto.FLOAT)
    mark_external(table, "big.onnx.bin", 0, ROWS * WIDTH * 4)
    path.write_bytes(model.SerializeToString())
    with (tmp_path / "big.onnx.bin").open("wb") as file:
        file.truncate(ROWS * WIDTH * 4)
    kinds, peak_kib = json.loads(subprocess.check_output([sys.executable, "-c", WORK, folder, path]))
    assert kinds == ["full", "delta", "delta"]
    assert peak_kib < 400 * 2**10
    with opened(folder).open_base(opened(folder).list(), 3) as base:
        found = run(base.path, {"id": np.array([0, ROWS - 1, ROWS])})["score"]
    assert found.sum(axis=1).tolist() == [0, 1, 128]
