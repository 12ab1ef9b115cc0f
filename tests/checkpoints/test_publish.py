import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from freshrank import FreshrankError, Publisher
from freshrank.checkpoints.publishing import difference
from session_group.delta import Delta, Rows
from session_group.errors import DeltaError, ModelError
from tests.checkpoints.models import (
    CASES,
    assert_holds,
    kind,
    opened,
    ranker,
    ranker_weights,
    run,
    save,
    scores,
    state,
    write_unchecked,
    zero_tail,
)

CASE_NAMES = sorted(path.parent.name for path in CASES.glob("*/next.onnx"))
NO_CASES = pytest.param(None, marks=pytest.mark.skip(reason="the real exports in ../shared/cases are absent"))


@pytest.mark.parametrize("name", CASE_NAMES or [NO_CASES])
def test_the_next_export_of_a_real_trainer_gives_its_scores(name, folder):
    case = CASES / name
    publisher = Publisher(folder)
    assert [publisher.publish(case / file) for file in ("model.onnx", "next.onnx")] == [1, 2]
    request = dict(np.load(case / "inputs.npz"))
    if (case / "inputs.json").exists():
        request |= {key: np.array(value) for key, value in json.loads((case / "inputs.json").read_text()).items()}
    assert kind(folder, 2) == "delta"
    assert state(folder, 2)[0].keys() == state(folder, 1)[0].keys()
    for version, file in ((1, "expected.npz"), (2, "next_expected.npz")):
        found = scores(folder, version, request)
        for output, wanted in np.load(case / file).items():
            maps = isinstance(found[output], list)  # from ZipMap
            values = [list(row.values()) for row in found[output]] if maps else found[output]
            np.testing.assert_allclose(values, wanted, atol=1e-5)


def test_a_delta_holds_only_what_changed(publisher, folder, weights, tmp_path):
    weights["item"][[2, 5]] += 1
    weights["dense"][0] = 0
    assert publisher.publish(ranker(tmp_path / "next.onnx", weights)) == 2
    delta = opened(folder).read_commit(2).delta
    assert {name: rows.ids.tolist() for name, rows in delta.rows.items()} == {"item": [2, 5]}
    assert list(delta.weights) == ["dense"]
    assert_holds(folder, weights)


def test_names_that_swap_places_are_matched_by_place(folder, tmp_path):
    first, second = ranker_weights(0, 8, 8), ranker_weights(1, 8, 8)
    publisher = Publisher(folder)
    publisher.publish(ranker(tmp_path / "a.onnx", first))
    path = ranker(tmp_path / "b.onnx", second, names={"user": "item", "item": "user", "dense": "MatMul_7"})
    model = onnx.load(path)
    nodes = [*reversed(model.graph.node[:4]), *model.graph.node[4:]]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, path)
    assert kind(folder, publisher.publish(path)) == "delta"
    assert_holds(folder, second)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"last": "Tanh"}, "full"),
        ({"weights": ranker_weights(items=7)}, "full"),
        ({"weights": ranker_weights(items=30)}, "delta"),
    ],
)
def test_growth_is_a_delta_and_other_changes_of_form_are_full(publisher, folder, tmp_path, options, expected):
    path = ranker(tmp_path / "next.onnx", **options)
    assert kind(folder, publisher.publish(path)) == expected
    assert opened(folder).read_commit(2).parent == 1
    np.testing.assert_equal(scores(folder), run(path))


def test_a_difference_too_large_for_a_delta_is_full(publisher, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(difference, "MAX_DIFFERENCE_BYTES", 100)
    assert kind(folder, publisher.publish(ranker(tmp_path / "next.onnx", ranker_weights(1)))) == "full"


def two_tables(path, left, right=None):
    """With no `right`, the exporter has merged two equal tables."""
    nodes = [helper.make_node("Identity", ["left"], ["right"])] if right is None else []
    nodes += [helper.make_node("Gather", [table, "user_id"], [f"{table}_rows"]) for table in ("left", "right")]
    nodes.append(helper.make_node("Sub", ["left_rows", "right_rows"], ["score"]))
    return save(path, nodes, ["user_id"], {"left": left} | ({} if right is None else {"right": right}))


def test_merged_tables_that_part_become_a_full_version(folder, weights, tmp_path):
    publisher, table = Publisher(folder), weights["item"]
    publisher.publish(two_tables(tmp_path / "a.onnx", table))
    assert kind(folder, publisher.publish(two_tables(tmp_path / "b.onnx", table + 1, table + 1))) == "delta"
    assert kind(folder, publisher.publish(two_tables(tmp_path / "c.onnx", table + 1, table))) == "full"
    np.testing.assert_allclose(scores(folder)["score"], 1, atol=1e-6)


def test_infinities_that_were_always_there_do_not_block_a_version(folder, weights, tmp_path):
    publisher = Publisher(folder)
    weights["dense"][0] = weights["item"][7] = -np.inf
    publisher.publish(ranker(tmp_path / "a.onnx", weights))
    weights["item"][1] += 1
    assert kind(folder, publisher.publish(ranker(tmp_path / "b.onnx", weights))) == "delta"
    weights["dense"][1] += 1
    assert kind(folder, publisher.publish(ranker(tmp_path / "c.onnx", weights))) == "full"
    assert_holds(folder, weights)


@pytest.mark.parametrize("name", ["item", "dense"])
def test_an_export_that_diverged_is_refused(publisher, folder, weights, tmp_path, name):
    weights[name][1] = np.nan
    with pytest.raises(DeltaError, match=f'"{name}".*not finite'):
        publisher.publish(ranker(tmp_path / "next.onnx", weights))
    assert opened(folder).list().versions == [1]


@pytest.mark.parametrize("damage", ["tail", "garbage", "nan", "snapshot"])
def test_a_good_export_after_a_bad_version_needs_nothing_from_it(publisher, folder, tmp_path, damage):
    if damage == "nan":
        write_unchecked(folder, Delta({"item": Rows(np.array([1]), np.full((1, 4), np.nan, np.float32), 8)}))
    elif damage == "garbage":
        (folder / "2.safetensors").write_text("oops")
    else:
        publisher.update({"item": ([1], [[1, 2, 3, 4]])})
        zero_tail(folder / "2.safetensors" if damage == "tail" else next(folder.glob("snapshots/*/model.onnx")))
    assert Publisher(folder).publish(ranker(tmp_path / "next.onnx", ranker_weights(1))) == 3
    assert kind(folder, 3) == "full"
    assert_holds(folder, ranker_weights(1))


def test_deltas_follow_a_hand_dropped_version(folder, weights, tmp_path):
    ranker(folder / "7" / "model.onnx", weights)
    publisher = Publisher(folder)
    assert publisher.update({"user": ([0], [[1, 1, 1, 1]])}) == 8
    assert kind(folder, publisher.publish(ranker(tmp_path / "next.onnx", ranker_weights(1)))) == "delta"
    weights["user"][0] = 1
    assert_holds(folder, weights, 8)
    assert_holds(folder, ranker_weights(1), 9)


def test_external_data_is_found_from_any_working_folder(folder, weights, tmp_path, monkeypatch):
    path = ranker(tmp_path / "export" / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    Publisher(folder).publish("export/m.onnx")
    path.with_name("w.bin").unlink()
    assert_holds(folder, weights)


def test_external_data_outside_the_folder_is_refused(folder, tmp_path):
    path = ranker(tmp_path / "export" / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    path.with_name("w.bin").rename(tmp_path / "outside.bin")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../outside.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=r"\.\./outside\.bin"):
        Publisher(folder).publish(path)
    assert not folder.exists()


def test_publishing_into_a_repository_names_the_mistake(publisher, folder, export):
    with pytest.raises(FreshrankError, match=r"is a repository.*ctr"):
        Publisher(folder.parent).publish(export)


def test_the_publisher_imports_nothing_that_only_the_server_needs(folder, export):
    script = (
        "import sys, freshrank; publisher = freshrank.Publisher(sys.argv[1]); publisher.publish(sys.argv[2]);"
        "publisher.update({'user': ([0], [[1, 2, 3, 4]])}); freshrank.TorchPublisher;"
        "print(sorted({'numba', 'onnxruntime', 'uvloop', 'grpc', 'torch', 'fastapi'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder, export], text=True) == "[]\n"
