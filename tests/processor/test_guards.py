import shutil

import numpy as np
import pytest

from freshrank import Publisher
from session_group.delta import Delta, Keys
from session_group.errors import DeltaError
from tests.processor.serving import (
    FIRST,
    compact,
    craft,
    filled,
    gain,
    logarithm,
    roll_back,
    row_delta,
    rows,
    snapshot_of,
    zero_tail,
)
from tests.support.calls import until
from tests.support.models import echo, save, with_weights

NINES = [9] * 4
MALFORMED = {
    "3 ids come with 2 rows": row_delta([0, 1, 2], [NINES] * 2),
    "id 1 is given more than once": row_delta([0, 1, 1], [NINES] * 3),
    "such as nan": row_delta([0, 1], [NINES, [np.nan] * 4]),
    "such as 1e+38": row_delta([0, 1], [NINES, [1e38] * 4]),
    "[1, 4] is needed": row_delta([0], [[9] * 5]),
    "id 16 is outside": row_delta([0, 16], [NINES] * 2),
    "cannot shrink": row_delta([0], [NINES], size=8),
    'no table or weight "tabel"': Delta(row_delta([0], [NINES]).rows | row_delta([0], [NINES], "tabel").rows),
    "such as inf": Delta(row_delta([0], [NINES]).rows, gain(np.inf)),
    "no vocabulary": Delta(row_delta([0], [NINES]).rows, keys={"id": Keys(*np.zeros((3, 1), np.int64))}),
}


def test_a_malformed_delta_is_refused_whole_and_its_rows_never_appear(serve, folder, publisher):
    live = serve(folder)
    for version, (reason, delta) in enumerate(MALFORMED.items(), 2):
        craft(folder, version, 1, delta)
        assert (live.refusal(version).cause, live.status().version) == ("guard", 1)
        assert reason in live.refusal(version).reason
    assert live.status().refusal_counts == {"guard": len(MALFORMED)}
    assert publisher.resume() == 1
    live.reach(publisher.update(rows({5: 7})))
    for served in (live, serve(folder)):
        assert served.values(0, 1, 2, 5) == [0, 4, 8, 7]


def test_the_publisher_stops_malformed_rows_before_a_server_sees_them(serve, folder, publisher):
    served = serve(folder)
    for delta in list(MALFORMED.values())[:5]:
        with pytest.raises(DeltaError):
            publisher.update({name: (change.ids, change.values) for name, change in delta.rows.items()})
    served.reach(publisher.update(rows({5: 7})))
    assert (served.values(0, 1, 5), served.status().version, served.status().refusals) == ([0, 4, 7], 2, ())


def test_a_delta_waits_for_its_missing_parent(serve, folder, publisher, tmp_path):
    served = serve(copy := shutil.copytree(folder, tmp_path / "copy" / "m"))
    publisher.update(rows({0: 2}))
    publisher.update(rows({1: 3}))
    craft(copy, 4, 3, row_delta([0], [NINES]), "0" * 32)
    assert "version 3, is missing" in served.refusal(4).reason
    shutil.copy(folder / "3.safetensors", copy)
    until(lambda: "version 2, is missing" in served.refusal(3).reason)
    assert served.values(0, 1) == [0, 4]
    shutil.copy(folder / "2.safetensors", copy)
    served.reach(3)
    assert served.values(0, 1) == [2, 3]


def test_a_delta_from_another_history_is_refused(serve, folder, publisher, export, tmp_path):
    other = Publisher(tmp_path / "other")
    other.publish(export(filled(5)))
    other.update(rows({0: 9}))
    served = serve(folder)
    (tmp_path / "other" / "2.safetensors").rename(folder / "2.safetensors")
    assert "from another history" in served.refusal(2).reason
    assert served.values(0) == [0]


def test_the_same_delta_twice_has_no_effect(serve, folder, publisher):
    served = serve(folder)
    publisher.update(rows({0: 2}))
    served.reach(publisher.update(rows({0: 3})))
    updates = served.status().updates
    for name in ("2.safetensors", "4.safetensors"):
        shutil.copy(folder / "2.safetensors", folder / "copy.tmp")
        (folder / "copy.tmp").replace(folder / name)
    assert "is a copy of version 2" in served.refusal(4).reason
    assert (served.values(0), served.status().updates) == ([3], updates)


@pytest.mark.parametrize("change", [{"weights": gain(-1)}, {"rows": rows({61: -1})}], ids=["dense", "row"])
def test_scores_that_stop_being_finite_refuse_a_delta_and_all_that_builds_on_it(serve, folder, export, change):
    (publisher := Publisher(folder)).publish(export(logarithm()))
    live = serve(folder)
    publisher.update(**change)
    assert "finite in its parent" in live.refusal(2).reason
    publisher.update(rows({0: 2}))
    for served in (live, serve(folder)):
        assert served.refusal(3).cause == "parent"
        assert "builds on version 2" in served.refusal(3).reason
        assert (served.values(0, 61), served.processor.why_not_ready()) == ([0, 0], None)
    publisher.resume(1)
    live.reach(publisher.update(rows({1: np.e})))
    assert live.values(0, 1, 61) == pytest.approx([0, 1, 0])


@pytest.mark.parametrize("dropped", [False, True])
def test_a_full_version_that_is_not_finite_is_refused_live_and_at_a_start(serve, folder, export, dropped):
    (publisher := Publisher(folder)).publish(export(logarithm()))
    live, bad = serve(folder), with_weights(logarithm(), **gain(-1))
    if dropped:
        save(bad, folder / "2.tmp" / "model.onnx").parent.rename(folder / "2")
    else:
        publisher.publish(export(bad), full=True)
    for served in (live, serve(folder), serve(folder, "retained_versions=1")):
        assert (served.refusal(2).cause, served.status().version) == ("guard", 1)


def test_a_snapshot_does_not_lead_round_the_finite_guard_at_a_start(serve, folder, export):
    (publisher := Publisher(folder)).publish(export(logarithm()))
    publisher.update(weights=gain(-1))
    publisher.update(rows({0: 2}))
    publisher.update(rows({0: 3}))
    assert compact(folder, 8, newest=True).snapshots == [4]
    assert serve(folder, "retained_versions=1").status().version == 1


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.full
def test_the_drift_limit_refuses_a_jump_live_at_a_start_and_after_compaction(serve, folder, publisher, export, full):
    live = serve(folder, "max_score_drift=1.5")
    for step in (1, 2, 3, 10, 11):
        publisher.publish(export(with_weights(echo(), table=FIRST + step)), full=full)
    live.refusal(6)
    cold = serve(folder, "max_score_drift=1.5")
    assert compact(folder, 4, newest=True).pruned == [1, 2]
    for served in (live, cold, serve(folder, "max_score_drift=1.5")):
        assert "moved by 7 on average; max_score_drift is 1.5" in served.refusal(5).reason
        assert (served.status().version, served.values(0)) == (4, [3])
    live.reach(roll_back(folder, 3))
    assert live.values(0) == [2]


def test_pruning_a_refused_jump_does_not_get_it_served(serve, folder, publisher):
    served = serve(folder, "max_score_drift=1.5")
    for step in (10, 11, 12):
        publisher.update({"table": (range(16), FIRST + step)})
    served.refusal(4)
    compact(folder, 1)
    until(lambda: "moved by 12" in served.refusal(4).reason)
    assert served.status().version == 1


def test_a_raised_drift_limit_lets_the_refused_version_in(serve, folder, publisher):
    (folder / "config.yaml").write_text("max_score_drift: 0.5")
    served = serve(folder)
    served.refusal(publisher.update(weights=gain(3)))
    (folder / "config.yaml").write_text("max_score_drift: 5")
    served.reach(2)


def test_a_rollback_to_a_refused_version_is_refused(serve, folder, publisher, export):
    served = serve(folder, "max_score_drift=1.5")
    served.refusal(publisher.publish(export(filled(500)), full=True))
    served.reach(roll_back(folder, 1))
    assert served.refusal(roll_back(folder, 2)).cause == "parent"
    assert serve(folder, "max_score_drift=1.5").status().version == 3


@pytest.mark.parametrize("damage", ["delta", "header", "snapshot", "dropped", "not a file"])
def test_a_start_with_a_broken_newest_version_serves_the_newest_good_one(serve, folder, publisher, export, damage):
    publisher.update(rows({0: 2}))
    if damage == "delta":
        zero_tail(folder / f"{publisher.update(rows({0: 3}))}.safetensors")
    elif damage == "header":
        (folder / "3.safetensors").write_bytes(b"")
    elif damage == "snapshot":
        zero_tail(snapshot_of(folder, publisher.publish(export(filled(3)), full=True)) / "model.onnx")
    elif damage == "dropped":
        save(echo(), folder / "3" / "model.onnx").write_bytes(b"no model")
    else:
        (folder / "3.safetensors").mkdir()
    served = serve(folder)
    assert (served.processor.why_not_ready(), served.status().version, served.values(0)) == (None, 2, [2])
    assert [refusal.version for refusal in served.status().refusals] == [3]


def test_a_damaged_snapshot_is_passed_over_while_its_history_is_there(serve, folder, publisher):
    for step in range(2, 6):
        publisher.update(rows({step: step}))
        if step == 3:
            compact(folder, 8, newest=True)
    zero_tail(snapshot_of(folder, 3) / "model.onnx")
    served = serve(folder)
    assert (served.values(2, 3, 4, 5), served.status().refusals) == ([2, 3, 4, 5], ())


def test_a_damaged_snapshot_with_no_history_is_served_once_it_is_mended(serve, folder, publisher):
    publisher.update(rows({0: 2}))
    compact(folder, 1)
    whole = zero_tail(path := snapshot_of(folder, 2) / "model.onnx")
    served = serve(folder)
    assert "checksum does not match" in served.processor.why_not_ready()
    path.write_bytes(whole)
    served.reach(2)


def test_a_snapshot_leads_a_running_server_round_a_damaged_delta(serve, folder, publisher, tmp_path):
    served = serve(copy := shutil.copytree(folder, tmp_path / "copy" / "m"))
    publisher.update(rows({0: 2}))
    publisher.update(rows({1: 3}))
    compact(folder, 8, newest=True)
    zero_tail(folder / "2.safetensors")
    for name in ("2.safetensors", "3.safetensors"):
        (copy / name).hardlink_to(folder / name)
    served.refusal(3)
    shutil.copytree(snapshot_of(folder, 3), snapshot_of(copy, 3))
    served.reach(3)
    assert served.values(0, 1) == [2, 3]


def test_a_folder_with_a_commits_number_is_a_conflict_until_it_goes(serve, folder, publisher):
    live = serve(folder)
    live.reach(publisher.update(rows({0: 2})))
    save(filled(9), folder / "2" / "model.onnx")
    cold = serve(folder)
    assert all("conflict" in served.refusal(2).reason for served in (live, cold))
    assert (live.values(0), cold.values(0)) == ([2], [0])
    shutil.rmtree(folder / "2")
    cold.reach(2)
    assert cold.values(0) == [2]


def test_publishing_a_good_export_recovers_from_a_refusal_live_and_at_a_start(serve, folder, publisher, tmp_path):
    live = serve(folder, "max_score_drift=5")
    publisher.publish(save(with_weights(echo(), gain=np.full(4, 1000, np.float32)), tmp_path / "wild.onnx"))
    assert live.refusal(2).cause == "guard"
    publisher.update(rows={"table": ([0], [[1] * 4])})
    assert live.refusal(3).cause == "parent"
    publisher.publish(save(with_weights(echo(), gain=np.full(4, 2, np.float32)), tmp_path / "good.onnx"))
    publisher.update(rows={"table": ([1], [[5] * 4])})
    for server in (live, serve(folder, "max_score_drift=5")):
        until(lambda server=server: server.status().version == 5)
        assert server.status().retained == (4, 5)


def test_an_export_is_judged_by_itself_after_one_that_did_not_fit_the_settings(serve, folder, publisher, export):
    settings = "unknown_ids=default", "default_row=10", "max_score_drift=100"
    live = serve(folder, *settings)
    assert live.refusal(publisher.publish(export(echo(8)))).cause == "settings"
    assert "max_score_drift" in live.refusal(publisher.publish(export(filled(1000)))).reason
    live.reach(publisher.publish(export(filled(3))))
    for served in (live, serve(folder, *settings)):
        assert (served.values(0, 99), served.status().version) == ([3, 3], 4)


@pytest.mark.parametrize("retained", [1, 2])
def test_a_snapshot_does_not_hide_bad_rows_that_the_samples_miss_from_a_start(serve, folder, export, retained):
    (publisher := Publisher(folder)).publish(export(logarithm()))
    (folder / "warmup.json").write_text('{"id": [1, 2]}')
    publisher.update(rows({50: -1}))
    compact(folder, 32, newest=True)
    publisher.update(rows({3: 2}))
    publisher.update(rows({3: 3}))
    served = serve(folder, f"retained_versions={retained}")
    assert (served.status().version, served.values(50)) == (1, [0])
