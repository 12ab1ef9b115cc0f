"""The real command and a real processor, on checkpoints that TensorFlow writes with DeepRec's names."""

import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from freshrank import EmbeddedProcessor
from tests.checkpoints.deeprec.trainer import TABLES, Trainer
from tests.support.calls import until

pytestmark = [pytest.mark.full, pytest.mark.skipif(not find_spec("tensorflow"), reason="needs the deeprec extra")]

# In a process of its own, to keep TensorFlow's libraries apart from PyTorch's. Two shards are merged, as DeepRec's are.
SAVE = """
import sys, numpy as np, tensorflow as tf
for prefix in map(str.strip, sys.stdin):
    tensors, shards = dict(np.load(sys.argv[1])), [f"{prefix}_temp/part-{n}" for n in range(2)]
    for n, shard in enumerate(shards):
        names = list(tensors)[n::2]
        values = [tf.constant(tensors[name]) for name in names]
        tf.raw_ops.SaveV2(prefix=shard, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=prefix)
    print("saved", flush=True)
"""


@pytest.fixture
def trainer(tmp_path):
    def save(prefix, tensors):
        np.savez(tmp_path / "tensors.npz", **tensors, note=np.array([b"text", b"is saved too"]))
        print(prefix, file=saver.stdin, flush=True)
        assert saver.stdout.readline() == "saved\n"

    command = [sys.executable, "-c", SAVE, tmp_path / "tensors.npz"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as saver:
        yield Trainer(tmp_path / "saved", save)


@contextmanager
def running(command, log):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:

        def wait_for(text):
            until(lambda: text in log.read_text() or process.poll() is not None, timeout_s=180)
            assert text in log.read_text(), log.read_text()

        try:
            yield wait_for
        finally:
            process.kill()


def test_a_server_scores_as_the_trainer_through_checkpoints_waits_and_a_restart(trainer, tmp_path):
    def assert_serves(version):
        assert processor.wait_for_version("ctr", version) == version
        np.testing.assert_allclose(processor.predict("ctr", trainer.request())["score"], trainer.scores(), atol=1e-5)

    command = [sys.executable, "-m", "freshrank", "follow-deeprec", trainer.folder, "--to", tmp_path / "ctr"]
    command += [f"--table={table}={variable}" for table, variable in TABLES.items()]
    with running(command, tmp_path / "log") as wait_for:
        wait_for("holds no full checkpoint")
        trainer.train(users=[7, 2**62 + 1], items=[10, 11, 12, 0, -5, 900_000_000_017])
        trainer.save_full()
        wait_for("published model.ckpt-5 as version 1")
    with EmbeddedProcessor(tmp_path / "ctr", {"unknown_ids": "default", "backend": "cpu"}) as processor:
        assert_serves(1)
        trainer.train(items=[11, 20])
        data = Path(f"{trainer.save_incremental()}.data-00000-of-00002")
        whole = data.read_bytes()
        data.write_bytes(whole[:10])
        with running(command, tmp_path / "log") as wait_for:
            wait_for("incremental_model.ckpt-10 is half-written or damaged")
            data.write_bytes(bytes(len(whole)))
            wait_for("Checksum does not match")
            data.write_bytes(whole)
            wait_for("published incremental_model.ckpt-10 as version 2")
            assert_serves(2)

            trainer.train(users=[8], items=[21], dense=True)
            prefix = trainer.save_incremental()
            wait_for("waiting: the dense weights have changed")
            trainer.export(prefix)
            wait_for("published incremental_model.ckpt-15 as version 3")
            assert_serves(3)

        trainer.train(items=[22], dense=True)
        trainer.evict(10)
        trainer.save_full()
        done = subprocess.run([*command, "--once"], capture_output=True, text=True, check=True)
        assert done.stdout == "published model.ckpt-20 as version 4\n"
        assert_serves(4)
