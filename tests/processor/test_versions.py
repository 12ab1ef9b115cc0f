import shutil
from pathlib import Path

import numpy as np
import pytest

from freshrank import Publisher
from freshrank.files.requests import read_requests
from session_group.errors import NotFoundError, UnknownIdError
from tests.processor.serving import FIRST, compact, craft, filled, gain, roll_back, row_delta, rows, shifted, traffic
from tests.support.calls import until
from tests.support.models import (
    Net,
    assert_close,
    echo,
    ranker,
    ranking_request,
    reference,
    save,
    weights_of,
    with_weights,
)

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"


def test_a_delta_changes_rows_and_dense_weights_together(serve, folder, publisher):
    served = serve(folder)
    served.reach(publisher.update(rows({3: 7}), weights=gain(2)))
    new, old = served.look_up(3, 4), served.look_up(3, 4, version=1)
    assert (new.version, new["rows"][:, 0].tolist(), new["dense"][0, 0]) == (2, [7, 16], 2)
    assert (old.version, old["rows"][:, 0].tolist(), old["dense"][0, 0]) == (1, [12, 16], 1)


def test_file_events_bring_versions_without_polling(serve, folder, publisher):
    served = serve(folder.parent, poll_interval_s=3600)
    until(lambda: publisher.update(rows({0: 1})) and served.status().version > 1)
    served.reach(publisher.update(rows({0: 2})))


def test_the_version_of_an_answer_can_be_asked_for_at_once(serve, folder, publisher):
    served = serve(folder)
    with traffic(lambda: served.look_up(0, version=served.look_up(0).version)) as answers:
        served.reach(publisher.update(rows({0: 2})))
    assert (answers[-1].version, answers[-1]["rows"][0, 0]) == (2, 2)


def test_a_restart_gives_the_scores_of_the_trainers_export(serve, folder, export):
    publisher, request = Publisher(folder), ranking_request()
    assert [publisher.publish(export(ranker(seed))) for seed in range(3)] == [1, 2, 3]
    assert len(list((folder / "snapshots").iterdir())) == 1
    served = serve(folder)
    assert_close(served.ask(request), reference(ranker(2), request))
    assert_close(served.ask(request, version=2), reference(ranker(1), request))


def test_retained_versions_span_a_full_version_and_a_restart(serve, folder, publisher, export):
    live = serve(folder, "retained_versions=3")
    live.reach(publisher.update(rows({0: 2})))
    live.reach(publisher.publish(export(filled(3, rows=8))))
    live.reach(publisher.update(rows({0: 4})))
    for served in (live, serve(folder, "retained_versions=3")):
        assert served.processor.metadata("m").versions == ("2", "3", "4")
        assert [served.values(0, version=version) for version in (2, 3, 4)] == [[2], [3], [4]]
        with pytest.raises(NotFoundError, match="no version 1; it retains 2, 3, 4"):
            served.look_up(0, version=1)


@pytest.mark.parametrize("retained", [1, 2, 8])
@pytest.mark.parametrize("across_full", [False, True])
def test_a_rollback_restores_rows_keys_and_dense_weights(serve, folder, export, retained, across_full):
    publisher = Publisher(folder)
    publisher.publish(export(echo()), keys={"id": list(range(100, 116))})
    live = serve(folder, f"retained_versions={retained}")
    live.reach(target := publisher.update(rows({100: 1, 500: 2}), weights=gain(2)))
    live.reach(publisher.update(rows({100: 3, 600: 4}), removed={"id": [500, 101]}, weights=gain(3)))
    if across_full:
        live.reach(publisher.publish(export(filled(9, rows=2)), keys={"id": [100, 600]}))
    live.reach(version := roll_back(folder, target))
    for served in (live, serve(folder, f"retained_versions={retained}")):
        answer = served.look_up(100, 101, 500)
        assert (answer.version, answer["rows"][:, 0].tolist(), answer["dense"][0, 0]) == (version, [1, 4, 2], 2)
        with pytest.raises(UnknownIdError):
            served.look_up(600)
    publisher.resume()
    live.reach(publisher.update(rows({700: 5})))
    assert live.values(100, 500, 700) == [1, 2, 5]


def test_the_versions_on_the_way_to_a_rollbacks_target_are_never_served(serve, folder, publisher):
    for step in range(2, 40):
        publisher.update(rows({0: step}))
    served = serve(folder)
    craft(folder, 40, 39, row_delta([0], [[np.nan] * 4]))
    craft(folder, 41, 38, row_delta([0], [[41] * 4]))
    served.reach(41)
    craft(folder, 42, 40, row_delta([1], [[42] * 4]))
    served.refusal(42)
    with traffic(lambda: served.look_up(0).version) as versions:
        served.reach(roll_back(folder, 30))
    assert set(versions) == {41, 43}
    assert (served.values(0), served.values(0, version=41)) == ([30], [41])


def test_a_rollback_to_a_skipped_child_of_a_held_version_keeps_what_is_retained(serve, folder, publisher, tmp_path):
    served = serve(copy := shutil.copytree(folder, tmp_path / "copy" / "m"))
    publisher.update(rows({0: 2}))
    shutil.copy(folder / f"{roll_back(folder, 1)}.safetensors", copy)
    served.reach(3)
    shutil.copy(folder / "2.safetensors", copy)
    served.reach(roll_back(copy, 2))
    assert (served.values(0), served.values(0, version=3)) == ([2], [0])


def test_a_server_that_falls_behind_pruning_goes_on_from_a_snapshot(serve, folder, publisher, tmp_path):
    (link := tmp_path / "m").symlink_to(shutil.copytree(folder, tmp_path / "old"))
    served = serve(link, "max_score_drift=1.5")
    for step in range(1, 8):
        publisher.update({"table": (range(16), FIRST + step)})
    assert compact(folder, 2).pruned == [1, 2, 3, 4, 5, 6]
    (tmp_path / "new").symlink_to(folder)
    (tmp_path / "new").replace(link)
    served.reach(8)
    assert (served.values(0, 1), served.status().refusals) == ([7, 11], ())


def test_compaction_beside_a_server_disturbs_nothing(serve, folder, publisher):
    served = serve(folder)
    with traffic(lambda: served.look_up(0)) as answers:
        for step in range(2, 41):
            publisher.update(rows({0: step}))
            if step % 5 == 0:
                compact(folder, 2)
        served.reach(40)
    assert all(answer["rows"][0, 0] == answer.version for answer in answers if answer.version > 1)
    assert (served.status().refusals, served.status().reason) == ((), "")


def test_a_plain_table_grows_and_the_rows_between_are_zeros(serve, folder, publisher):
    served = serve(folder)
    served.reach(publisher.update(rows({20: 5})))
    assert served.values(15, 18, 20, -1) == [60, 0, 5, 5]
    assert [table.rows for table in served.status().tables] == [21]
    with pytest.raises(UnknownIdError, match="0-15"):
        served.look_up(20, version=1)


def test_a_table_whose_size_the_graph_relies_on_does_not_grow(serve, folder, export):
    net = Net()
    ids = net.Mod(net.input("id", np.int64, "batch"), net.constant(16))
    Publisher(folder).publish(export(net.model(rows=net.Gather(net.weight("table", 16, 4), ids))))
    served = serve(folder)
    craft(folder, 2, 1, row_delta([16], [[1] * 4], size=17))
    assert "cannot grow from 16 to 17 rows" in served.refusal(2).reason


def test_a_table_that_is_also_a_matrix_changes_in_both_uses(serve, folder, export):
    net = Net()
    table = net.weight("table", 16, 4)
    looked_up = net.Gather(table, net.input("id", np.int64, "batch"))
    model = net.model(rows=looked_up, all=net.Gemm(looked_up, table, transB=1))
    (publisher := Publisher(folder)).publish(export(model))
    served, values, request = serve(folder), weights_of(model)["table"], {"id": np.array([2, 5])}
    values[5] = 3
    served.reach(publisher.update(rows({5: 3})))
    assert_close(served.ask(request), reference(with_weights(model, table=values), request))


def test_a_delta_to_a_constant_that_the_plan_relies_on_is_loaded_whole(serve, folder, export):
    (publisher := Publisher(folder)).publish(export(shifted()))
    live = serve(folder, "retained_versions=3")
    live.reach(publisher.update(rows({1: 7})))
    live.reach(publisher.update(weights={"offset": np.array([1])}))
    live.reach(publisher.update(rows({2: 9})))
    for served in (live, serve(folder, "retained_versions=3")):
        assert [served.values(0, 1, version=version) for version in (2, 3, 4)] == [[0, 7], [7, 8], [7, 9]]


def test_deltas_follow_a_hand_dropped_version(serve, folder):
    save(echo(), folder / "7" / "model.onnx")
    served = serve(folder)
    served.reach(Publisher(folder).update(rows({0: 8})))
    save(filled(9), folder / "9" / "model.onnx")
    served.reach(9)
    assert (served.values(0), served.values(0, version=8)) == ([9], [8])


@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASES.glob("*/next.onnx")) or [None])
def test_a_real_export_published_over_its_predecessor_gives_the_trainers_scores(serve, folder, case):
    if case is None:
        pytest.skip(f"there are no real exports in {CASES}")
    source, publisher = CASES / case, Publisher(folder)
    inputs = {}
    for path in source.glob("inputs.*"):
        inputs |= read_requests(path.read_bytes(), case)[0]
    publisher.publish(source / "model.onnx")
    served = serve(folder)
    served.reach(publisher.publish(source / "next.onnx"))
    for version, name in ((1, "expected.npz"), (2, "next_expected.npz")):
        answer, wanted = served.ask(inputs, version=version), dict(np.load(source / name))
        assert_close({output: answer[output] for output in wanted}, wanted)
