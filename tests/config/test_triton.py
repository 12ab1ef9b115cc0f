"""Reading a `config.pbtxt`."""

import contextlib
import math

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig

from freshrank.config.server import ServerSettings
from freshrank.config.triton.placement import Machine
from freshrank.config.triton.reading import read_triton_config
from freshrank.config.triton.tensors import Declared, find_reshapes
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.scheduling.rules import QueuePolicy, QueueRules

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
model_transaction_policy { decoupled: False }
"""


def read(text, given=(), gpus=0):
    data = text if isinstance(text, bytes) else text.encode()
    return read_triton_config(data, "models/ranker", given, Machine(8, gpus), lambda *_: "no\r\nsí".encode("utf-8-sig"))


def named(config):
    return {note.partition(" (")[0] for note in config.unused}


def test_what_applies_is_taken_and_the_rest_is_named_however_the_file_was_written():
    as_protobuf_writes_it = text_format.MessageToString(text_format.Parse(CONFIG, ModelConfig()))
    windows = CONFIG.replace("\n", "\r\n").encode("utf-8-sig")
    for text in (CONFIG, windows, CONFIG.encode("utf-16"), as_protobuf_writes_it):
        config = read(text)
        assert config.values == {
            "max_batch_rows": 256,
            "retained_versions": 3,
            "max_queued_requests": 500,
            "threads": 1,
            "backend": "cpu",
            "sessions": 3,
        }
        assert config.model.queue_rules == QueueRules(QueuePolicy(max_wait_s=30), 0, 0, {})
        assert config.model.labels == {"score": ["no", "sí"]}
        assert named(config) == {
            "dynamic_batching.preferred_batch_size",
            'parameter "enable_mem_arena"',
            "response_cache",
        }


def each_field(message, path=()):
    """Every field of Triton's own schema, as its path and a text that sets only it."""
    for field in message.fields:
        if field.message_type and field.message_type.fields:
            for inner, text in each_field(field.message_type, (*path, field.name)):
                yield inner, f"{field.name} {{ {text} }}"
        else:
            scalar = {field.TYPE_STRING: '"other"', field.TYPE_BOOL: "true"}.get(field.type, "1")
            value = "{}" if field.message_type else field.enum_type.values[-1].name if field.enum_type else scalar
            yield ".".join((*path, field.name)), f"{field.name}: {value}"


def test_every_field_of_tritons_schema_is_honoured_or_logged_or_fails_the_model():
    refused = """backend platform runtime batch_input batch_output sequence_batching ensemble_scheduling
        input.is_shape_tensor input.allow_ragged_batch input.is_non_linear_format_io output.is_shape_tensor
        output.is_non_linear_format_io cc_model_filenames model_operations model_transaction_policy
        model_repository_agents dynamic_batching.priority_levels"""  # the last lacks its default level
    logged = """name input.format optimization metric_tags parameters model_warmup response_cache model_metrics
        instance_group.rate_limiter instance_group.secondary_devices instance_group.profile instance_group.passive
        instance_group.host_policy dynamic_batching.preferred_batch_size dynamic_batching.max_queue_delay_microseconds
        dynamic_batching.preserve_ordering dynamic_batching.default_queue_policy.timeout_action
        dynamic_batching.priority_queue_policy"""  # the last lacks its levels
    fields = dict(each_field(ModelConfig.DESCRIPTOR))
    assert len(fields) > 100
    for path, text in fields.items():
        if any(f"{path}.".startswith(f"{name}.") for name in refused.split()):
            with pytest.raises(SettingsError, match=path.partition(".")[0].replace("dynamic_batching", "priority")):
                read(text, gpus=1)
        else:
            is_logged = any(f"{path}.".startswith(f"{name}.") for name in logged.split())
            assert bool(read(text, gpus=1).unused) == is_logged, path


@pytest.mark.parametrize(
    ("text", "batching", "size"),
    [
        ("max_batch_size: 0", False, 0),
        ('input { name: "x" dims: [-1] } output { name: "y" dims: [-1] }', False, 0),
        ("max_batch_size: 8", True, 8),
        ('backend: "onnxruntime"', True, None),
    ],
)
def test_a_model_with_no_batch_axis_is_never_batched(text, batching, size):
    config = read(text)
    assert (config.values.get("batching", True), config.model.max_batch_size) == (batching, size)


@pytest.mark.parametrize(
    ("groups", "gpus", "values"),
    [
        ("{ count: 1 kind: KIND_CPU }", 0, {"backend": "cpu", "sessions": 1, "threads": 8}),
        ("{ count: 3 kind: 2 }", 2, {"backend": "cpu", "sessions": 3, "threads": 3}),
        ("{ kind: KIND_CPU }", 2, {"backend": "cpu"}),
        ("{ count: 2 }", 3, {"gpus": [0, 1, 2], "sessions": 6}),
        ("{ count: 2 kind: KIND_GPU gpus: [0, 2] }, { passive: true }", 3, {"gpus": [0, 2], "sessions": 4}),
        ("{ count: 2 kind: KIND_GPU }", 0, {}),
    ],
)
def test_instances_use_every_core_or_are_counted_for_each_gpu(groups, gpus, values):
    assert read(f"instance_group [{groups}]", gpus=gpus).values == values
    assert read(f"instance_group [{groups}]", ["cpusets"], gpus).values == {}


def test_each_priority_level_has_its_policy():
    config = read("""dynamic_batching { priority_levels: 3 default_priority_level: 2
        default_queue_policy { max_queue_size: 9 }
        priority_queue_policy { key: 3 value { default_timeout_microseconds: 5000 allow_timeout_override: true } } }""")
    assert config.values == {}
    assert config.model.queue_rules == QueueRules(QueuePolicy(math.inf, False, 9), 3, 2, {3: QueuePolicy(0.005, True)})


@pytest.mark.parametrize(
    ("declared", "exported", "problem"),
    [
        (Declared("FP32", (-1, 3, 2)), (-1, 2, 3), "add a reshape"),
        (Declared("FP32", (-1, 4)), (-1,), "add a reshape"),
        (Declared("FP64", (-1,)), (-1,), "correct data_type"),
    ],
)
def test_a_tensor_that_contradicts_the_export_fails_the_model(declared, exported, problem):
    with pytest.raises(SettingsError, match=problem):
        find_reshapes("output", {"y": declared}, [Port("y", "FP32", exported)], True)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('name: "x"\ninput [ {\n', "line 3: expected a field's name or }"),
        ("max_batch_size: many", "max_batch_size must be a whole number"),
        ("max_bacth_size: 3", 'did you mean "max_batch_size"'),
        ("input: 3", "input takes fields in braces"),
        ('input { name: "x" dims: [2] reshape { shape: [3] } }', "differ in size"),
        ("a {" * 10_000, "32 levels"),
        ("sequence_batching { }", "no state is kept"),
        ("version_policy { specific { } }", "names 0 versions"),
        ('default_model_filename: "../2/model.onnx"', "inside the model's folder"),
        ('output { label_filename: "/labels.txt" }', "inside the model's folder"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_used_is_refused_with_the_reason(text, problem):
    with pytest.raises(SettingsError, match=problem):
        read(text)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(0, len(CONFIG)), st.integers(0, 12), st.text('{}[]<>:,"#\\ \n1a²', max_size=3), st.integers(0, 1))
def test_a_damaged_file_is_read_or_refused(start, length, text, gpus):
    with contextlib.suppress(SettingsError):
        assert read(CONFIG[:start] + text + CONFIG[start + length :], (), gpus).describe().startswith("took")


def test_models_to_load_need_explicit_control(monkeypatch):
    with pytest.raises(SettingsError, match="needs --model-control-mode explicit"):
        ServerSettings.from_flags(load_model=["a"])
    with pytest.raises(SettingsError, match="no other beside it"):
        ServerSettings.from_flags(model_control_mode="explicit", load_model=["*", "a"])
    monkeypatch.setenv("FRESHRANK_LOAD_MODEL", "a, b")
    assert ServerSettings.from_flags(model_control_mode="EXPLICIT").load_model == ["a", "b"]
