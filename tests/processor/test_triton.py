"""Which file and which version of a Triton model answers, and when models are loaded."""

import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from freshrank import FeaturePublisher, Publisher
from session_group.errors import InvalidRequestError, NotFoundError
from tests.processor.serving import filled, rows
from tests.support.calls import until
from tests.support.models import Net, echo, save


def drop(folder, *versions, config=None):
    """Each version's table is filled with its own number."""
    for version in versions:
        save(filled(int(version)), folder / str(version) / "model.onnx")
    if config is not None:
        (folder / "config.pbtxt").write_text(config)


def specific(*versions):
    return f"version_policy {{ specific {{ versions: {list(versions)} }} }}"


def test_the_named_file_answers_and_deltas_build_on_it(serve, folder):
    drop(folder, 1, config='default_model_filename: "tuned.onnx"')
    save(filled(2), folder / "1/tuned.onnx")
    save(filled(3), folder / "1/other.onnx")
    served = serve(folder.parent)
    assert served.values(0) == [2]
    (folder / "config.pbtxt").write_text('default_model_filename: "other.onnx"')
    until(lambda: served.values(0) == [3])
    with Publisher(folder) as publisher:
        publisher.update(rows=rows({1: 9}))
    served.reach(2)
    assert served.values(0, 1) == [3, 9]
    drop(folder, 3)
    assert 'lacks "other.onnx"' in served.refusal(3).reason


def test_an_edit_that_is_refused_does_not_change_which_file_answers(serve, folder):
    drop(folder, 1, config='default_model_filename: "tuned.onnx"')
    save(filled(11), folder / "1/tuned.onnx")
    served = serve(folder)
    drop(folder, config='default_model_filname: "tuned.onnx"')
    until(lambda: "the earlier settings stay" in served.status().reason)
    save(filled(2), folder / "new/model.onnx")
    save(filled(12), folder / "new/tuned.onnx").parent.rename(folder / "2")
    for field in ("first", "second"):  # the pass that reports the second began after a whole one had seen version 2
        drop(folder, config=f"{field}: 1")
        until(lambda field=field: f'"{field}"' in served.status().reason)
    assert served.values(0) == [11]
    drop(folder, config='default_model_filename: "tuned.onnx"')
    served.reach(2)
    assert served.values(0) == [12]


def test_the_named_file_may_have_any_ending(serve, folder):
    save(filled(2), folder / "1/model.onnx").rename(folder / "1/weights")
    drop(folder, config='default_model_filename: "weights"')
    assert serve(folder.parent).values(0) == [2]


def test_specific_versions_serve_and_an_edit_rolls_back(serve, folder):
    drop(folder, 1, 2, 3, config=specific(1))
    served = serve(folder)
    assert (served.values(0), served.status().retained) == ([1], (1,))
    for versions in ((1, 3), (2,)):
        drop(folder, config=specific(*versions))
        served.reach(versions[-1])
        assert (served.values(0), served.status().retained) == ([versions[-1]], versions)
    drop(folder, config=specific(4))
    until(lambda: "asks for version 4" in served.status().reason)
    assert served.values(0) == [2]
    save(filled(4), folder / "new/model.onnx").parent.rename(folder / "4")
    served.reach(4)


def test_specific_versions_may_be_deltas(serve, folder, publisher):
    for value in range(2, 6):
        publisher.update(rows=rows({0: value}))
    drop(folder, config=specific(2, 4))
    served = serve(folder)
    assert (served.status().retained, served.values(0), served.values(0, version=2)) == ((2, 4), [4], [2])


def test_folders_that_triton_would_read_otherwise_are_reported(serve, folder, caplog):
    drop(folder, 1, "02", config="")
    with caplog.at_level(logging.WARNING):
        served = serve(folder)
        until(lambda: "serves the folder 02 as version 2" in caplog.text)
        save(filled(3), folder / "1/model.onnx")
        until(lambda: "the files of version 1 have changed" in caplog.text)
    assert (served.values(0), served.values(0, version=1)) == ([2], [1])


def test_strict_readiness_waits_for_a_model_that_failed_at_the_start(serve, folder):
    drop(folder, 1)
    drop(other := folder.with_name("other"), 1, config='backend: "python"')
    assert serve(folder.parent).processor.why_not_ready() is None
    processor = serve(folder.parent, strict_readiness=True).processor
    assert 'its backend is "python"' in processor.why_not_ready()
    drop(other, config='backend: "onnxruntime"')
    until(lambda: processor.why_not_ready() is None)


def test_an_initializer_that_is_named_as_an_input_is_optional(serve, folder):
    net = Net()
    model = net.model(y=net.Mul(net.input("x", np.float32, "n", 2), net.constant([2, 3], np.float32, "scale")))
    model.graph.input.append(helper.make_tensor_value_info("scale", TensorProto.FLOAT, [2]))
    save(model, folder / "1/model.onnx")
    drop(folder, config='input [{ name: "x" dims: [-1, 2] }, { name: "scale" dims: [2] optional: true }]')
    served, x = serve(folder), np.ones((3, 2), np.float32)
    assert [(one.name, one.optional) for one in served.status().inputs] == [("x", False), ("scale", True)]
    assert served.ask({"x": x})["y"].tolist() == [[2, 3]] * 3
    assert served.ask({"scale": np.array([5, 7], np.float32), "x": x})["y"].tolist() == [[5, 7]] * 3
    with Publisher(folder) as publisher:
        publisher.update(weights={"scale": np.array([4, 6], np.float32)})
    served.reach(2)
    assert served.ask({"x": x})["y"].tolist() == [[4, 6]] * 3
    FeaturePublisher(folder, key="id").update([5], {"x": [[1.0, 2.0]]})
    until(lambda: "id" in [one.name for one in served.status().inputs])
    assert served.ask({"id": np.array([5])})["y"].tolist() == [[4, 12]]


@pytest.mark.parametrize("dims", ["", "dims: [4]", "dims: [-1, 4]", "dims: [2, 2] reshape { shape: [4] }"])
def test_a_file_with_only_outputs_leaves_the_batch_axis_to_the_export(serve, folder, dims):
    drop(folder, 1, config=f'output {{ name: "rows" {dims} }}')
    served = serve(folder)
    assert served.look_up(0, 1, 2)["rows"].shape == ((3, 2, 2) if "reshape" in dims else (3, 4))
    assert served.processor.find("m").max_batch_size > 0


def test_under_explicit_control_a_model_changes_only_when_it_is_loaded(serve, folder):
    drop(folder, 1)
    served = serve(folder.parent, model_control_mode="explicit", wait=False)
    processor = served.processor
    until(lambda: processor.why_not_ready() is None)
    with pytest.raises(NotFoundError, match="it is not loaded"):
        served.values(0)
    processor.order("m", True).result(60)
    drop(folder, 2)
    drop(folder.with_name("later"), 1)
    processor.order("later", True).result(60)
    assert served.values(0) == [1]
    reloading = processor.order("m", True)
    while not reloading.done():
        assert served.values(0) in ([1], [2])
    assert served.values(0) == [2]

    save(echo(), folder / "3/model.onnx").write_bytes(b"broken")
    with pytest.raises(InvalidRequestError, match='failed to load "m": version 3'):
        processor.order("m", True).result(60)
    assert served.values(0) == [2]
    onnx.save(filled(3), folder / "3/model.onnx")
    for order in [processor.order("m", load) for load in (False, True, False)]:
        order.result(60)
    assert {(one.name, one.reason) for one in processor.summaries()} == {("m", "unloaded"), ("later", "")}


def test_without_polling_every_model_is_loaded_at_the_start(serve, folder):
    drop(folder, 1)
    drop(folder.with_name("other"), 1)
    for flags in ({"model_control_mode": "none"}, {"model_control_mode": "explicit", "load_model": ["*"]}):
        assert [model.state for model in serve(folder.parent, **flags).processor.status()] == ["ready"] * 2


def test_a_model_to_load_at_the_start_that_is_missing_fails(serve, folder):
    drop(folder, 1)
    served = serve(folder.parent, model_control_mode="explicit", load_model=["n"])
    assert "--load-model names it" in served.processor.why_not_ready()
