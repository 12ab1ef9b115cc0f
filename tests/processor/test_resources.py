import gc
import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from freshrank import Publisher
from freshrank.checkpoints.storage.scratch import scratch_folder, sweep_scratch
from freshrank.processor.loading.builder import Builder
from session_group.errors import DeviceError, UnknownIdError
from session_group.group import SessionGroup
from tests.processor.serving import craft, filled, roll_back, row_delta, rows, traffic
from tests.support.calls import until
from tests.support.models import echo, save


@pytest.fixture
def lives(monkeypatch):
    """For each group, the threads that built it and freed it and its tables. No collection runs by itself."""
    records, build = [], Builder.build

    def watched(*arguments):
        group = build(*arguments)
        records.append(record := [threading.current_thread().name])
        for part in (group, group._history.store):
            weakref.finalize(part, lambda: record.append(threading.current_thread().name))
        return group

    monkeypatch.setattr(Builder, "build", watched)
    gc.disable()
    yield records
    gc.enable()


def alive(lives):
    return sum(len(record) < 3 for record in lives)


def test_versions_arrive_under_traffic_and_are_loaded_and_freed_by_the_update_threads(
    serve, folder, publisher, export, lives
):
    (other := Publisher(folder.with_name("other"))).publish(export(echo()))
    served = serve(folder.parent)
    with traffic(*[lambda: served.look_up(0)] * 3) as answers:
        for name, writer in (("other", other), ("m", publisher)):
            for step in range(2, 12):
                served.reach(writer.publish(export(filled(step)), full=step % 3 > 0), name)
    assert all(answer["rows"][0, 0] == answer.version for answer in answers if answer.version > 1)
    until(lambda: alive(lives) == 4, 10)
    assert {name for record in lives for name in record} == {"update-m", "update-other"}


def test_nothing_keeps_a_group_that_was_refused_replaced_or_unloaded(
    serve, folder, publisher, export, lives, monkeypatch
):
    def broken(*_):
        raise DeviceError("the card has fallen off the bus")

    folder.with_name("not yet a model").mkdir()
    before = set(threading.enumerate())
    served = serve(folder.parent, "retained_versions=1", unload_after_s=0)
    with pytest.raises(UnknownIdError):
        served.look_up(99)
    craft(folder, 2, 1, row_delta([0], [[np.nan] * 4]))
    served.refusal(2)
    save(filled(np.nan), folder / "3.tmp" / "model.onnx").parent.rename(folder / "3")
    served.refusal(3)
    with monkeypatch.context() as patch:
        patch.setattr(SessionGroup, "_warmed_runner", broken)
        served.refusal(publisher.publish(export(filled(4)), full=True))
        until(lambda: alive(lives) == 1, 10)
    served.reach(publisher.publish(export(filled(5)), full=True))
    served.reach(roll_back(folder, 1))
    (folder / "config.yaml").write_text("sessions: 3")
    until(lambda: len(served.status().sessions) == 3)
    until(lambda: alive(lives) == 1, 10)
    shutil.rmtree(folder)
    until(lambda: alive(lives) == 0, 10)
    assert {name for record in lives for name in record} == {"update-m"}
    until(lambda: {thread.name for thread in set(threading.enumerate()) - before} <= {"discovery", "file-events"}, 10)


def test_only_a_few_models_load_at_once(serve, folder, export, monkeypatch):
    loading, most, build, release = set(), [], Builder.build, threading.Event()

    def watched(builder, name, *arguments):
        loading.add(name)
        most.append(len(loading))
        release.wait(60)
        try:
            return build(builder, name, *arguments)
        finally:
            loading.remove(name)

    monkeypatch.setattr(Builder, "build", watched)
    for number in range(12):
        save(echo(), folder.with_name(f"m{number}") / "1" / "model.onnx")
    served = serve(folder.parent, wait=False)
    until(lambda: len(loading) >= 4 and len(served.processor.status()) == 12)
    release.set()
    served.settle()
    assert (max(most), {status.state for status in served.processor.status()}) == (4, {"ready"})


def test_a_sweep_takes_abandoned_scratch_folders_only(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as used:
        (used / "model.onnx").touch()
        shutil.copytree(used, f"{used}-abandoned")
        other = shutil.copytree(used, tmp_path / "freshrank-other")
        sweep_scratch()
        assert set(tmp_path.iterdir()) == {used, other}


def usage(pid):
    process = Path(f"/proc/{pid}")
    return np.array(
        [
            int(process.joinpath("statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 2**20,
            len(list(process.joinpath("fd").iterdir())),
            len(list(process.joinpath("task").iterdir())),
            len(process.joinpath("maps").read_text().splitlines()),
        ]
    )


@pytest.mark.full
def test_memory_descriptors_threads_and_mappings_level_off(start, folder, export):
    size, random, readings = 200_000, np.random.default_rng(0), []
    (publisher := Publisher(folder, keep_versions=None)).publish(path := export(filled(1, rows=size)))
    with start(folder, "--gateways=0") as server:
        for step in range(1, 201):
            good, ids = publisher.version, random.choice(size, 40_000, replace=False)
            if step % 4 == 0:
                craft(folder, good + 1, good, row_delta(ids, np.full((len(ids), 4), np.nan), size=size))
                until(lambda wanted=step // 4: server.status()[0].refusal_counts.get("guard") == wanted)
                publisher.resume(good)
            else:
                if step % 10 == 1:
                    publisher.publish(path, full=True)
                else:
                    values = random.random((len(ids), 4), np.float32)
                    publisher.update({"table": (ids, values)}, weights={"gain": values[0]})
                until(lambda: server.status()[0].version == publisher.version)
            if step % 20 == 0:
                readings.append(usage(server.pid))
    growth = np.min(readings[-3:], 0) - np.max(readings[1:4], 0)
    assert (growth <= [12, 2, 2, 12]).all(), readings


def test_a_delta_reads_little_however_many_versions_were_refused(serve, folder, publisher, monkeypatch):
    craft(folder, 2, 1, row_delta([0], [[np.nan] * 4]))
    for version in range(3, 400):
        craft(folder, version, version - 1, row_delta([0], [[version] * 4]))
    served, stat, calls = serve(folder, poll_interval_s=3600), Path.stat, []

    def counted(path, **options):
        calls.append(threading.current_thread().name)
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", counted)
    craft(folder, 400, 399, row_delta([0], [[400] * 4]))
    served.refusal(400)
    publisher.resume(1)
    served.reach(publisher.update(rows({0: 1})))
    assert 0 < calls.count("update-m") < 300
