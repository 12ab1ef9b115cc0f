"""All that needs no TensorFlow: the checkpoints have DeepRec's names, and NumPy's format."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from freshrank import FreshrankError
from freshrank.checkpoints.deeprec import follower as follower_module
from freshrank.checkpoints.deeprec.follower import POSITION, Follower
from freshrank.checkpoints.deeprec.saved import NotReadyError
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store
from freshrank.cli.deeprec import follow_deeprec
from tests.checkpoints.deeprec.trainer import TABLES, NpzTensors, Trainer, save_npz
from tests.support.s3 import s3_server, s3_url  # noqa: F401


class Subject:
    def __init__(self, root, restarts):
        self.root, self.restarts, self.follower = root, restarts, None
        self.folder = ModelFolder(open_store(root / "ctr"))

    def follow(self):
        """The steps that were published."""
        if self.restarts or self.follower is None:
            self.follower = Follower(self.root / "saved", self.root / "ctr", TABLES, NpzTensors)
        with closing(self.follower):
            return [checkpoint.step for checkpoint, _ in self.follower.catch_up()]

    def newest(self):
        return self.folder.read_commit(self.folder.list().highest)

    def assert_scores_as(self, trainer):
        listing = self.folder.list()
        base = self.folder.materialise(listing, listing.highest, self.root / f"whole-{listing.highest}")
        feed = {}
        for name, keys in trainer.request().items():
            rows = dict(zip(base.vocabularies[name].keys, base.vocabularies[name].rows, strict=True))
            feed[name] = np.array([rows.get(key, 0) for key in keys])
        session = onnxruntime.InferenceSession(base.path, providers=["CPUExecutionProvider"])
        np.testing.assert_allclose(session.run(None, feed)[0], trainer.scores(), atol=1e-5)


@pytest.fixture
def trainer(tmp_path):
    trainer = Trainer(tmp_path / "saved")
    trainer.train(users=[7, 2**62 + 1], items=[10, 11, 12, 0, -5, 900_000_000_017])
    trainer.save_full()
    return trainer


@pytest.fixture(params=[False, True], ids=["running", "restarted"])
def subject(request, tmp_path, trainer):
    subject = Subject(tmp_path, request.param)
    assert subject.follow() == [5]
    return subject


def test_a_full_checkpoint_is_one_version_and_is_published_once(subject, trainer):
    subject.assert_scores_as(trainer)
    assert subject.follow() == []
    assert subject.folder.list().versions == [1]


def test_each_incremental_checkpoint_is_one_delta_with_its_dense_weights(subject, trainer):
    trainer.train(items=[11, 20])
    trainer.save_incremental()
    trainer.train(users=[8], items=[21], dense=True)
    trainer.save_incremental(export=True)
    assert subject.follow() == [10, 15]
    subject.assert_scores_as(trainer)
    commit = subject.newest()
    assert (commit.version, commit.kind, len(commit.delta.weights)) == (3, "delta", 1)
    assert [len(rows.ids) for rows in commit.delta.rows.values()] == [1, 1, 1]

    trainer.train(users=[8])
    trainer.save_incremental()
    assert subject.follow() == [20]
    subject.assert_scores_as(trainer)


def test_checkpoints_that_change_nothing_do_not_stop_it(subject, trainer):
    for items, save in ([], "incremental"), ([20], "incremental"), ([], "incremental"), ([], "full"), ([21], "full"):
        trainer.train(items=items)
        getattr(trainer, f"save_{save}")(export=False)
        assert subject.follow() == [trainer.step]
    subject.assert_scores_as(trainer)


def test_it_waits_for_the_export_of_changed_dense_weights(subject, trainer):
    trainer.train(items=[11], dense=True)
    prefix = trainer.save_incremental()
    with pytest.raises(NotReadyError, match=r"dense weights have changed.*incremental_model.ckpt-10.onnx"):
        subject.follow()
    trainer.export(prefix)
    export = Path(f"{prefix}.onnx")
    export.write_bytes(export.read_bytes()[:-40])
    with pytest.raises(NotReadyError, match="not a whole ONNX model"):
        subject.follow()
    assert subject.newest().version == 1
    trainer.export(prefix)
    assert subject.follow() == [10]
    subject.assert_scores_as(trainer)


def test_an_ordinary_variable_that_is_saved_by_rows_counts_as_dense(subject, trainer):
    trainer.train(items=[11])
    prefix = trainer.save_incremental()
    rows = {"hour-sparse_incr_keys": np.array([3]), "hour-sparse_incr_values": np.ones((1, 4), np.float32)}
    save_npz(prefix, NpzTensors(prefix).names | rows)
    with pytest.raises(NotReadyError, match="dense weights have changed"):
        subject.follow()


def test_a_later_checkpoint_brings_the_rows_of_one_that_never_got_an_export(subject, trainer):
    trainer.train(items=[11, 20], dense=True)
    trainer.save_incremental()
    trainer.train(items=[21], dense=True)
    trainer.save_incremental(export=True)
    assert subject.follow() == [15]
    subject.assert_scores_as(trainer)


@pytest.mark.parametrize("ending", ["index", "data-00000-of-00001"])
def test_nothing_goes_over_a_half_written_full_checkpoint(subject, trainer, ending):
    trainer.train(items=[11])
    path = Path(f"{trainer.save_full()}.{ending}")
    trainer.train(items=[12])
    trainer.save_incremental(export=True)
    whole = path.read_bytes()
    path.unlink() if ending == "index" else path.write_bytes(whole[:100])
    with pytest.raises(NotReadyError, match=r"model.ckpt-10"):
        subject.follow()
    assert subject.newest().version == 1
    path.write_bytes(whole)
    assert subject.follow() == [10, 15]
    subject.assert_scores_as(trainer)


def test_a_later_full_checkpoint_is_a_delta_that_drops_evicted_keys(subject, trainer):
    trainer.train(items=[20])
    trainer.save_incremental()
    assert subject.follow() == [10]
    for evicted, items in (([10, 11, 12], [30]), ([], [31]), ([20], [32, 33, 34, 10])):
        trainer.train(items=items)
        for item in evicted:
            trainer.evict(item)
        trainer.save_full(export=False)
        assert subject.follow() == [trainer.step]
        subject.assert_scores_as(trainer)
        assert (subject.newest().kind, list(subject.newest().delta.rows)) == ("delta", ["bias:0", "item:0"])
    trainer.train(users=[9], items=[40], dense=True)
    trainer.save_full()
    trainer.train(users=[9])
    trainer.save_incremental()
    assert subject.follow() == [trainer.step - 5, trainer.step]
    subject.assert_scores_as(trainer)


def test_a_changed_graph_is_a_full_version_with_all_rows(subject, trainer):
    trainer.negated = True
    trainer.train(items=[11, 20])
    trainer.save_incremental(export=True)
    assert (subject.follow(), subject.newest().kind) == ([10], "full")
    subject.assert_scores_as(trainer)


def test_an_incremental_checkpoint_over_the_size_of_a_delta_is_still_published(subject, trainer, monkeypatch):
    monkeypatch.setattr(follower_module, "MAX_DIFFERENCE_BYTES", 1)
    trainer.train(items=[11, 20])
    trainer.save_incremental()
    assert subject.follow() == [10]
    subject.assert_scores_as(trainer)


@pytest.mark.parametrize("event", ["crash", "rollback"])
def test_it_recovers_when_the_newest_version_is_not_the_one_it_noted(tmp_path, trainer, event):
    subject, position = Subject(tmp_path, restarts=True), tmp_path / "ctr" / POSITION
    subject.follow()
    noted = position.read_bytes()
    trainer.train(items=[11, 20])
    trainer.save_incremental()
    subject.follow()
    if event == "crash":
        position.write_bytes(noted)
    else:
        Writer(tmp_path / "ctr", None).rollback(1)
    assert subject.follow() == ([10] if event == "crash" else [])
    trainer.train(items=[21])
    trainer.save_incremental()
    assert subject.follow() == [15]
    subject.assert_scores_as(trainer)


def test_it_does_not_go_back_to_an_older_full_checkpoint(subject, trainer):
    trainer.train(items=[11])
    prefix = trainer.save_full()
    subject.follow()
    for path in trainer.folder.glob(f"{prefix.name}.*"):
        path.unlink()
    with pytest.raises(NotReadyError, match=f"older than .* delete .*{POSITION}"):
        subject.follow()


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (TABLES | {"user_id": "input/usr"}, 'no embedding variable "input/usr"; did you mean "input/user"'),
        ({"user": "input/user"}, 'no table or input of ids "user"; did you mean "user_id"'),
        ({"item_id": "input/item"}, 'several tables.*"item:0", "bias:0"'),
        ({"user_id": "input/user", "input/_5:0": "input/item"}, "is given both"),
        ({"user_id": "input/user"}, 'input "item_id" reads table "item:0", which has only one row'),
        ({"item:0": "input/item"}, 'input "item_id" also reads table "bias:0"'),
        (TABLES | {"user_id": "input/bias"}, r"holds float32 \[6, 1\].*shape \[6, 4\]"),
    ],
)
def test_a_wrong_table_is_named_and_nothing_is_published(tmp_path, trainer, tables, cause):
    with pytest.raises(FreshrankError, match=cause) as caught:
        list(Follower(trainer.folder, tmp_path / "ctr", tables, NpzTensors).catch_up())
    assert not isinstance(caught.value, NotReadyError)
    assert not (tmp_path / "ctr").exists()


def test_a_variable_with_rows_in_ssd_files_is_refused(tmp_path, trainer):
    (trainer.folder / "model.ckpt-5-input_item_part_1-ssd_record.index").touch()
    with pytest.raises(FreshrankError, match='"input/item" in SSD files'):
        Subject(tmp_path, restarts=True).follow()


@pytest.mark.full
def test_it_publishes_to_a_bucket_and_resumes_from_it(trainer, s3_url):  # noqa: F811
    def follow():
        return [version for _, version in Follower(trainer.folder, s3_url, TABLES, NpzTensors).catch_up()]

    assert follow() == [1]
    trainer.train(items=[20])
    trainer.save_incremental()
    assert (follow(), follow()) == ([2], [])


@pytest.mark.parametrize(
    ("folder", "tables", "cause"),
    [
        ("missing", ["a=b"], "is not a folder"),
        (".", ["a"], "NAME=VARIABLE"),
        (".", ["a=b", "a=c"], "two variables"),
        (".", ["a=b", " a = b:0"], "holds no full checkpoint"),
    ],
)
def test_the_command_names_what_is_wrong(tmp_path, folder, tables, cause):
    with pytest.raises(FreshrankError, match=cause):
        follow_deeprec(tmp_path / folder, str(tmp_path / "ctr"), tables, once=True)
