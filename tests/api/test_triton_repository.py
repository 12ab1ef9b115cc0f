"""A Triton repository, served as it is."""

import contextlib

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from tritonclient.grpc.model_config_pb2 import ModelConfig

from freshrank.config.triton import read_triton_config
from session_group.errors import SettingsError
from tests.api import models
from tests.api.calls import TRANSPORTS, get, infer, wait_until

CONFIG = """
name: "ranker"  # as in the folder's name
platform: "onnxruntime_onnx"
max_batch_size : 256
input [ { name: "item_id", data_type: TYPE_INT64, dims: [ 1 ], reshape: { shape: [ ] } } ]
output { name: 'score' data_type: TYPE_FP32 dims: 1 label_filename: "labels #1.txt" }
instance_group [ { count: 2; kind: KIND_CPU }, { count: 1 kind: KIND_CPU } ]
version_policy: { latest: { num_versions: 3 } }
dynamic_batching <
  preferred_batch_size: [ 64, 128 ]
  default_queue_policy { max_queue_size: 500 default_timeout_microseconds: 30000000 }
>
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
parameters { key: "enable_mem_" "arena" value: { string_value: "1" } }
response_cache { enable: true }
"""
RESHAPES = """
max_batch_size: 8
input { name: "x" dims: [6] reshape { shape: [2, 3] } }
output [{ name: "x_out" dims: [3, 2] reshape { shape: [2, 3] } }, { name: "id_out" dims: [1] reshape { shape: [] } }]
"""


def read(text, given=(), gpu_usable=False):
    return read_triton_config(text if isinstance(text, bytes) else text.encode(), "config.pbtxt", given, gpu_usable)


def test_what_applies_is_taken_and_the_rest_is_named_however_the_file_was_written():
    as_protobuf_writes_it = text_format.MessageToString(text_format.Parse(CONFIG, ModelConfig()))
    for text in (
        CONFIG,
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        as_protobuf_writes_it,
    ):
        config = read(text)
        assert config.values == {
            "max_batch_rows": 256,
            "retained_versions": 3,
            "max_queued_requests": 500,
            "latency_target_ms": 30_000,
            "threads": 1,
            "backend": "cpu",
            "sessions": 3,
        }
        assert set(config.ignored) == {
            "output.label_filename",
            "dynamic_batching.preferred_batch_size",
            'parameters."enable_mem_arena"',
            "response_cache.enable",
        }


def test_gpu_groups_apply_only_where_there_is_a_gpu_and_the_user_has_placed_nothing():
    text = "instance_group [{ count: 2 kind: KIND_GPU gpus: [0, 1] }]"
    assert read(text, gpu_usable=True)[:2] == ({"gpus": [0, 1], "sessions": 4}, [])
    assert read(text)[:2] == ({}, ["instance_group of KIND_GPU (no GPU is in use, so it runs on the CPU)"])
    assert read(text, ["cpusets"], gpu_usable=True).values == {}


def test_what_changes_answers_in_triton_is_never_dropped_in_silence():
    text = 'version_policy { specific { versions: [1] } } sequence_batching { } backend: "python"'
    assert read(text).ignored == ["version_policy.specific", "sequence_batching", "backend"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('name: "x"\ninput [ {\n', "line 3: expected a field's name or }"),
        ("max_batch_size: many", "max_batch_size must be a whole number"),
        ("input: 3", "input takes fields in braces"),
        ('input { name: "x" dims: [2] reshape { shape: [3] } }', "differ in size"),
        ("a {" * 10_000, "32 levels"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_refused_with_the_place(text, problem):
    with pytest.raises(SettingsError, match=problem):
        read(text)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(0, len(CONFIG)), st.integers(0, 12), st.text('{}[]<>:,"#\\ \n1a²', max_size=3), st.booleans())
def test_a_damaged_file_is_read_or_refused(start, length, text, gpu_usable):
    with contextlib.suppress(SettingsError):
        assert read(CONFIG[:start] + text + CONFIG[start + length :], (), gpu_usable).describe().startswith("took")


def test_an_empty_list_in_place_of_a_name_is_read_as_no_name():
    assert read("input { name: [] } parameters { key: [] }").ignored == ['parameters.""']


def test_it_is_served_with_its_settings_under_ours_and_follows_edits(start, tmp_path):
    folder = tmp_path / "ranker"
    (export := folder / "1/model.onnx").mkdir(parents=True)
    onnx.save(models.ranker(), export / "model.onnx", save_as_external_data=True, location="weights.bin")
    (folder / "config.pbtxt").write_text(CONFIG)
    models.write_repository(tmp_path, grid=models.echo(x=(TensorProto.FLOAT, 2, 3), id=(TensorProto.INT64,)))
    (tmp_path / "grid/config.pbtxt").write_text(RESHAPES)
    with start(tmp_path, "--gateways=0") as server:

        def sessions():
            return next(len(model.sessions) for model in server.status() if model.name == "ranker")

        x = np.arange(12, dtype=np.float32)
        for transport, shape in zip(TRANSPORTS, [(2, 6), (2, 6), (2, 2, 3)], strict=True):
            outputs = infer(server, transport, "grid", {"x": x.reshape(shape), "id": [7, 8]}).outputs
            assert (outputs["x_out"].tolist(), outputs["id_out"].tolist()) == (x.reshape(2, 3, 2).tolist(), [[7], [8]])
        metadata = get(server.http, "/v2/models/grid").json()
        assert [port["shape"] for port in metadata["inputs"] + metadata["outputs"]] == [
            [-1, 6],
            [-1],
            [-1, 3, 2],
            [-1, 1],
        ]

        outcome = infer(server, "grpc", "ranker", {"item_id": [[3], [4]]})
        np.testing.assert_allclose(outcome.outputs["score"], models.scores([3, 4]), rtol=1e-6)
        assert sessions() == 3
        assert "ignored output.label_filename, dynamic_batching.preferred_batch_size" in server.log()
        (folder / "config.pbtxt").write_text(CONFIG.replace("count: 2", "count: 3"))
        wait_until(lambda: sessions() == 4)
        (folder / "config.yaml").write_text("sessions: 1")
        wait_until(lambda: sessions() == 1)
