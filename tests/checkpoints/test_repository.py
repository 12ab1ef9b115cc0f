import itertools
import shutil

import numpy as np
import pytest

from freshrank import Publisher
from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading import replay
from freshrank.checkpoints.reading.repository import export_id, find_models
from freshrank.checkpoints.storage.location import open_store
from session_group.delta import Delta, Keys, Rows
from session_group.errors import DeltaError
from session_group.graph.export import read_export
from tests.checkpoints.models import assert_holds, opened, ranker, ranker_weights, state, write_unchecked, zero_tail

ROW = [1, 2, 3, 4]


def chain(folder, version, **options):
    model = opened(folder)
    return model.chain(model.list(), version, **options)


def test_versions_are_in_numeric_order_and_stray_entries_are_ignored(folder):
    for name in (
        "9/model.onnx",
        "10/ranker.ONNX",
        "0012/model.onnx",
        "1.tmp/model.onnx",
        ".ipynb_checkpoints/3/m.onnx",
    ):
        ranker(folder / name)
    for name in (".DS_Store", "4", "5.safetensors.tmp", ".6.safetensors", "11.safetensors", "10/._ranker.onnx", "-2"):
        (folder / name).touch()
    (folder / "13").mkdir()
    listing = opened(folder).list()
    assert (listing.versions, listing.commits, set(listing.dropped)) == ([9, 10, 11, 12], {11}, {9, 10, 12})
    assert_holds(folder, ranker_weights(), 10)
    assert_holds(folder, ranker_weights(), 12)


def test_the_number_of_a_folder_still_being_copied_is_not_taken(publisher, folder):
    (folder / "2").mkdir()
    (folder / "2" / "weights.bin").touch()
    assert publisher.update() == 3


def test_models_are_found_in_a_repository_or_alone(publisher, folder):
    root = folder.parent
    ranker(root / "2024" / "1" / "model.onnx")
    ranker(root / ".hidden" / "1" / "model.onnx")
    (root / "notes").mkdir()
    (root / "README.md").touch()
    assert {name: store.local_path for name, store in find_models(open_store(root)).items()} == {
        "2024": root / "2024",
        "ctr": folder,
    }
    assert list(find_models(open_store(f"{folder}/"))) == ["ctr"]
    assert find_models(open_store(root / "notes")) == {}
    with pytest.raises(MissingError):
        find_models(open_store(root / "absent"))


def test_a_config_map_is_followed_through_its_link_swap(folder):
    for seed in (0, 1):
        ranker(folder / f"..{seed}" / "1" / "model.onnx", ranker_weights(seed))
    (folder / "..data").symlink_to("..0")
    (folder / "1").symlink_to("..data/1")
    model = opened(folder)
    stamp, content = model.list().stamp(1), model.content_id(model.list(), 1)
    assert_holds(folder, ranker_weights(0))
    (folder / "..next").symlink_to("..1")
    (folder / "..next").replace(folder / "..data")
    assert model.list().versions == [1]
    assert model.list().stamp(1) != stamp
    assert model.content_id(model.list(), 1) == export_id(read_export(folder / "1" / "model.onnx")) != content
    assert_holds(folder, ranker_weights(1))


def test_a_chain_follows_parents_and_not_numbers(publisher, folder):
    for row in range(3):
        publisher.update({"user": ([row], [ROW])})
    Writer(folder, None).rollback(2)
    Publisher(folder).update({"user": ([5], [ROW])})
    assert (chain(folder, 6).base, chain(folder, 6).deltas) == (1, [2, 5, 6])


def test_a_delta_with_a_missing_parent_is_refused(publisher, folder):
    publisher.update({"user": ([0], [ROW])})
    publisher.update({"user": ([1], [ROW])})
    (folder / "2.safetensors").unlink()
    with pytest.raises(CheckpointError, match="parent of version 3, version 2, is missing"):
        chain(folder, 3)


@pytest.mark.parametrize("dropped", [False, True])
def test_a_delta_from_another_history_is_refused(publisher, folder, tmp_path, dropped):
    publisher.update({"user": ([0], [ROW])})
    other = tmp_path / "other"
    path = ranker(other / "1" / "model.onnx" if dropped else tmp_path / "other.onnx", ranker_weights(1))
    if not dropped:
        Publisher(other).publish(path)
    shutil.copy(folder / "2.safetensors", other)
    with pytest.raises(CheckpointError, match="another history"):
        chain(other, 2)


def test_a_commit_copied_under_another_number_is_refused(publisher, folder):
    publisher.update({"user": ([0], [ROW])})
    shutil.copy(folder / "2.safetensors", folder / "3.safetensors")
    with pytest.raises(CheckpointError, match="copy of version 2"):
        opened(folder).read_commit(3)


def test_a_dropped_folder_with_a_commits_number_is_a_conflict(publisher, folder):
    publisher.update({"user": ([0], [ROW])})
    ranker(folder / "1" / "model.onnx")
    assert opened(folder).list().conflicts == {1}
    with pytest.raises(CheckpointError, match="version 1 is a conflict"):
        chain(folder, 2)


def test_a_folder_with_several_exports_says_so(folder):
    ranker(folder / "1" / "a.onnx")
    ranker(folder / "1" / "b.onnx")
    with pytest.raises(CheckpointError, match=r"2 \.onnx files"):
        chain(folder, 1)


def test_a_version_copied_in_any_order_opens_only_when_whole(tmp_path):
    weights, source = ranker_weights(users=500), tmp_path / "source"
    Publisher(source).publish(ranker(tmp_path / "m.onnx", weights))
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    assert len(files) == 4
    for number, order in enumerate(itertools.permutations(files)):
        target, stamps = tmp_path / str(number), set()
        for name in order:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            data = (source / name).read_bytes()
            (target / name).write_bytes(data[: len(data) // 2])
            stamps.add(opened(target).list().stamp(1))
            with pytest.raises(CheckpointError):
                state(target, 1)
            (target / name).write_bytes(data)
        assert opened(target).list().stamp(1) not in stamps
        assert_holds(target, weights)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "vocabularies.safetensors", "manifest.json"])
def test_a_zeroed_tail_in_any_file_of_a_snapshot_is_found(folder, tmp_path, name):
    Publisher(folder).publish(ranker(tmp_path / "m.onnx", ranker_weights(users=500)), keys={"user_id": ["abc"]})
    zero_tail(next(folder.glob(f"snapshots/*/{name}")))
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        state(folder)


def test_files_that_change_while_they_are_open_are_reported(folder):
    ranker(folder / "1" / "model.onnx")
    model = opened(folder)
    with pytest.raises(CheckpointError, match="changed while"), model.open_base(model.list(), 1):
        ranker(folder / "1" / "model.onnx", ranker_weights(users=9))


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        (Delta({"user": Rows(np.arange(3), np.ones((2, 4), np.float32), 6)}), "3 ids come with 2 rows"),
        (Delta({"user": Rows(np.arange(1), np.ones((1, 4), np.float32), 2**50)}), "cannot grow"),
        (Delta(weights={"absent": np.ones(1)}), "no table or weight"),
        (Delta(keys={"absent": Keys(*[np.arange(1)] * 3)}), "no vocabulary"),
    ],
)
def test_a_delta_that_does_not_fit_its_parent_is_not_replayed(publisher, folder, delta, cause):
    write_unchecked(folder, delta)
    with pytest.raises(DeltaError, match=f"version 2: .*{cause}"):
        state(folder)


def test_replay_is_right_across_blocks_and_scratch_files(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "BLOCK_BYTES", 16 * 37)
    monkeypatch.setattr(replay, "_MEMORY_BYTES", 1000)
    random, weights, publisher = np.random.default_rng(0), ranker_weights(users=500), Publisher(folder)
    publisher.publish(ranker(tmp_path / "m.onnx", weights))
    for step in range(20):
        if step == 10:
            publisher.update(weights={"user": weights["user"] + 1})
            weights["user"] += 1
        weights["user"] = np.pad(weights["user"], ((0, 10), (0, 0)))
        ids = np.append(random.choice(len(weights["user"]) - 1, 40, replace=False), len(weights["user"]) - 1)
        weights["user"][ids] = random.normal(size=(41, 4))
        publisher.update({"user": (ids, weights["user"][ids])})
    assert_holds(folder, weights)
