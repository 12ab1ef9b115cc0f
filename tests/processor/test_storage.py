import itertools
import shutil
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import onnx
import pytest

from freshrank import Publisher
from freshrank.checkpoints.errors import ConflictError, StoreError
from freshrank.checkpoints.storage.local import LocalStore
from freshrank.processor.following.watch import pause_s
from session_group.delta import Delta
from session_group.errors import NotFoundError
from session_group.tables import budget
from tests.processor.serving import craft, filled, row_delta, rows, shifted, snapshot_of, traffic, zero_tail
from tests.support.calls import until
from tests.support.models import echo, save

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
KILLED_WRITER = """
import os, signal, sys, freshrank
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
freshrank.Publisher(sys.argv[1]).update({"table": ([0], [[9.0] * 4])})
"""


@pytest.fixture
def listings(monkeypatch):
    """`await_more` returns once a poll that began after the call has ended. `faults` holds what listings do next."""

    class Listings:
        counts, faults = Counter(), {}

        def await_more(self, path):
            wanted = self.counts[path] + 6
            until(lambda: self.counts[path] >= wanted)

    def view(store):
        if threading.current_thread().name.startswith(("update-", "discovery")):
            Listings.counts[store.local_path] += 1
            if fault := next(Listings.faults.get(store.local_path, iter(())), None):
                return fault(real(store))
        return real(store)

    real = LocalStore.view
    monkeypatch.setattr(LocalStore, "view", view)
    return Listings()


def fail(_):
    raise StoreError("the mount is stale")


def without(*hidden):
    def hide(view):
        names = view.names
        view.names = lambda folder="": [name for name in names(folder) if hidden and name not in hidden]
        return view

    return hide


def copy_slowly(files, source, target, paused):
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        data = (source / name).read_bytes()
        (target / name).write_bytes(data[: len(data) // 2])
        paused()
        (target / name).write_bytes(data)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.full
def test_a_full_version_copied_in_any_order_serves_once_it_is_whole(
    serve, folder, publisher, export, tmp_path, listings, order
):
    served = serve(copy := shutil.copytree(folder, tmp_path / "copy" / "m"), poll_interval_s=0.01)
    snapshot = snapshot_of(folder, publisher.publish(export(filled(2, rows=512)), full=True))
    files = [path.relative_to(folder) for path in (folder / "2.safetensors", *sorted(snapshot.iterdir()))]

    def paused():
        listings.await_more(copy)
        assert (served.look_up(1).version, served.values(1), served.processor.why_not_ready()) == (1, [4], None)

    copy_slowly([*files[3:], *(files[index] for index in order)], folder, copy, paused)
    served.reach(2)
    assert served.values(511) == [2]


@pytest.mark.parametrize("order", list(itertools.permutations(["model.onnx", "weights.bin"])), ids=str)
def test_an_export_copied_by_hand_serves_once_it_is_whole(serve, folder, publisher, export, listings, order):
    served, source = serve(folder, poll_interval_s=0.01), export(filled(2), **EXTERNAL).parent

    def paused():
        listings.await_more(folder)
        assert served.values(1) == [4]

    copy_slowly(order, source, folder / "2", paused)
    served.reach(2)
    assert served.values(1) == [2]


def test_a_delta_with_a_zeroed_tail_serves_once_it_is_whole(serve, folder, publisher):
    publisher.update(rows({0: 2}))
    publisher.update(rows({1: 3}))
    whole = zero_tail(folder / "2.safetensors")
    served = serve(folder)
    assert (served.refusal(2).cause, served.refusal(3).cause, served.values(0)) == ("checkpoint", "parent", [0])
    (folder / "2.safetensors").write_bytes(whole)
    served.reach(3)
    assert served.values(0, 1) == [2, 3]


def test_of_two_publishers_one_wins_and_a_killed_one_leaves_no_version(serve, folder, publisher):
    served, rival = serve(folder), Publisher(folder)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, folder], check=False).returncode == -9
    assert any(path.name.startswith(".") for path in folder.iterdir())
    with traffic(lambda: served.values(0, 1)) as seen:
        served.reach(publisher.update(rows({1: 2})))
        with pytest.raises(ConflictError):
            rival.update(rows({0: 3}))
    assert ({tuple(values) for values in seen}, served.status().refusals) == ({(0, 4), (0, 2)}, ())


@pytest.mark.parametrize("harm", ["overwrite", "truncate", "delete"])
def test_answers_outlive_the_files_that_they_came_from(serve, folder, export, listings, harm):
    save(filled(1, rows=4096), folder / "1" / "model.onnx", **EXTERNAL)
    served = serve(folder)
    served.reach(Publisher(folder).update(rows({0: 2})))
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if harm == "delete":
            path.unlink()
        else:
            with path.open("r+b") as file:
                file.write(b"\xff" * path.stat().st_size) if harm == "overwrite" else file.truncate(0)
    listings.await_more(folder)
    assert (served.values(0, 4095), served.values(0, version=1)) == ([2, 1], [1])
    assert served.processor.why_not_ready() is None
    if harm == "delete":
        assert "version 2 has gone" in served.status().reason


def test_a_failing_store_unloads_nothing_and_other_models_still_update(serve, folder, publisher, export, listings):
    (other := Publisher(folder.with_name("other"))).publish(export(echo()))
    served = serve(folder.parent, poll_interval_s=0.01)
    with traffic(lambda: served.values(0), lambda: served.values(0, model="other")):
        listings.faults[folder] = itertools.repeat(fail)
        until(lambda: "the mount is stale" in served.status().reason)
        publisher.update(rows({0: 2}))
        served.reach(other.update(rows({0: 2})), "other")
        assert (served.status().version, served.processor.why_not_ready()) == (1, None)
        listings.faults[folder] = iter([fail, without()])
        listings.faults[folder.parent] = iter([fail] * 3 + [without()] * 2 + [without("m")] * 4)
        publisher.update(rows({0: 3}))
        served.reach(3)
        for _ in range(2):
            listings.await_more(folder.parent)
    assert (served.status().reason, served.status().refusals) == ("", ())


def test_the_pause_doubles_after_each_failure_up_to_a_limit():
    for failures, (low, high) in {0: (1, 1), 1: (1.5, 2), 3: (6, 8), 10**6: (22.5, 30)}.items():
        assert low <= pause_s(1, failures) <= high
    assert pause_s(100, 5) == 100


def test_versions_are_in_numeric_order(serve, folder):
    for version in (9, 10):
        save(filled(version), folder / str(version) / "model.onnx")
    assert serve(folder).values(0) == [10]


def test_links_are_followed_and_stray_entries_ignored(serve, folder):
    for step in (1, 2):
        save(filled(step), folder / f"..{step}" / str(step) / "model.onnx")
    (folder / "..1" / "config.yaml").write_text("retained_versions: 2")
    (folder / "..2" / "config.yaml").write_text("unknown_ids: zeros")
    (folder / "..data").symlink_to("..1")
    for name in ("1", "2", "config.yaml"):
        (folder / name).symlink_to(f"..data/{name}")
    for parent in (folder, folder.parent):
        (parent / ".DS_Store").write_bytes(b"\0")
        for stray in (".ipynb_checkpoints/3", "7.tmp"):
            save(filled(9), parent / stray / "model.onnx")
    served = serve(folder.parent)
    assert ([status.name for status in served.processor.status()], served.values(0)) == (["m"], [1])
    (folder / "..new").symlink_to("..2")
    (folder / "..new").replace(folder / "..data")
    served.reach(2)
    until(lambda: served.status().reason == "" and served.status().retained == (2,))
    assert served.values(0, 99) == [2, 0]


def test_external_data_loads_from_another_working_folder_and_may_not_leave_its_own(serve, folder, monkeypatch):
    path = save(filled(1), folder / "1" / "model.onnx", **EXTERNAL)
    monkeypatch.chdir(folder.parent.parent)
    served, model = serve("models"), onnx.load(path, load_external_data=False)
    assert served.values(0) == [1]
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../outside.bin"
    shutil.copy(path.with_name("weights.bin"), folder / "outside.bin")
    (folder / "2.tmp").mkdir()
    (folder / "2.tmp" / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "2.tmp").rename(folder / "2")
    assert "../outside.bin" in served.refusal(2).reason


def test_a_memory_budget_refuses_a_load_or_an_update_with_the_bytes(serve, folder, publisher, export):
    served = serve(folder, "memory_budget_bytes=4MiB")
    craft(folder, 2, 1, row_delta(range(200_000), np.ones((200_000, 4)), size=200_000))
    publisher.publish(export(filled(3, rows=300_000)), full=True)
    for version in (2, 3):
        refusal = served.refusal(version)
        assert (refusal.cause, "bytes are needed" in refusal.reason, "are free" in refusal.reason) == ("capacity", 1, 1)
    assert served.values(1) == [4]
    publisher.resume(1)
    served.reach(publisher.update(rows({0: 5})))
    assert served.values(0, 1) == [5, 4]


def test_a_version_refused_for_memory_is_served_once_there_is_some(serve, folder, publisher, monkeypatch):
    served = serve(folder)
    with monkeypatch.context() as patch:
        patch.setattr(budget, "free_memory_bytes", lambda: 0)
        craft(folder, 2, 1, row_delta(range(200_000), np.ones((200_000, 4)), size=200_000))
        assert "0 bytes of memory are free" in served.refusal(2).reason
        craft(folder, 3, 2, row_delta([0], [[3] * 4], size=200_000))
        assert (served.refusal(3).cause, served.values(1)) == ("parent", [4])
    served.reach(3)
    assert served.values(0, 1) == [3, 1]


def test_a_full_disk_refuses_a_version_that_must_be_written_out(serve, folder, export, monkeypatch):
    Publisher(folder).publish(export(shifted()))
    served, usage = serve(folder), shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage(path) if path == folder else usage(path)._replace(free=10)
    )
    craft(folder, 2, 1, Delta(weights={"offset": np.array([1])}))
    assert (served.refusal(2).cause, served.values(1)) == ("capacity", [4])
    assert "and 10 are free" in served.refusal(2).reason


def test_models_come_and_go_with_their_folders(serve, folder, publisher):
    served = serve(folder.parent, unload_after_s=0)
    with traffic(lambda: served.values(0), served.processor.why_not_ready) as seen:
        save(filled(5), folder.with_name("models") / "1" / "model.onnx")
        served.reach(1, "models")
        assert served.values(0, model="models") == [5]
        shutil.rmtree(folder.with_name("models"))
        until(lambda: served.status("models") is None)
        with pytest.raises(NotFoundError):
            served.values(0, model="models")
        until(lambda: "update-models" not in [thread.name for thread in threading.enumerate()])
    assert all(result in ([0], None) for result in seen)
