"""Judges the fields that no step has taken. One that is not known to leave every answer as it is fails the model."""

from collections.abc import Iterator

from freshrank.config.triton.pbtxt import Message, messages
from session_group.delta import nearest
from session_group.tensors import quote


def _by_field(fields_by_reason: dict[str, str]) -> dict[str, str]:
    return {field: reason for reason, fields in fields_by_reason.items() for field in fields.split()}


_UNUSED = _by_field(
    {
        "a free session never waits to fill a batch": (
            "dynamic_batching.preferred_batch_size dynamic_batching.max_queue_delay_microseconds"
        ),
        "the settings backend and precision choose how the model runs": "optimization",
        "sessions are placed by the settings gpus and cpusets": (
            "instance_group.rate_limiter instance_group.secondary_devices instance_group.profile "
            "instance_group.host_policy"
        ),
        "it only describes the data": "input.format",
        "warm-up requests come from warmup_file, or are generated": "model_warmup",
        "every request is computed": "response_cache",
        "metrics have fixed labels and buckets": "metric_tags model_metrics",
    }
)
_REFUSED = _by_field(
    {
        "no state is kept between requests; make it an input and an output": "sequence_batching",
        "there are no ensembles; merge the steps into one ONNX model": "ensemble_scheduling",
        "requests are not joined end to end; send padded tensors, or the lengths as an input": (
            "batch_input batch_output input.allow_ragged_batch"
        ),
        "it is for TensorRT plans, and only ONNX models are served": (
            "input.is_shape_tensor output.is_shape_tensor input.is_non_linear_format_io output.is_non_linear_format_io"
        ),
        "every GPU runs the same file; name it in default_model_filename": "cc_model_filenames",
        "libraries of custom operators are not loaded": "model_operations.op_library_filename",
        "each request gets exactly one reply": "model_transaction_policy.decoupled",
        "agents, which may check or change the files, are not run": "model_repository_agents.agents",
    }
)
_POLICY = "dynamic_batching.priority_queue_policy"
# Their fields are judged one by one.
_SECTIONS = {
    *("input", "input.reshape", "output", "output.reshape", "instance_group", "parameters", "parameters.value"),
    *("version_policy", "version_policy.latest", "version_policy.all", "version_policy.specific"),
    *("dynamic_batching", "dynamic_batching.default_queue_policy", _POLICY, f"{_POLICY}.value"),
    *("model_operations", "model_transaction_policy", "model_repository_agents"),
}


def unused_fields(message: Message, section: str = "") -> Iterator[str]:
    """Each with the reason. Raises ValueError at one that could change an answer."""
    for name, values in message.items():
        field = section + name
        if field in _SECTIONS:
            for inner in messages(message, name):
                yield from unused_fields(inner, f"{field}.")
        elif field in _UNUSED:
            yield f"{field} ({_UNUSED[field]})"
        elif field not in _REFUSED:
            known = nearest(field, ["max_batch_size", "default_model_filename", *_SECTIONS, *_UNUSED, *_REFUSED])
            hint = f"; {known}" if known.endswith("?") else ""
            raise ValueError(f"the field {quote(field)} is not known, and might change an answer{hint}")
        elif any(str(value).lower() not in ("false", "f", "0") for value in values):
            raise ValueError(f"{field} is not supported, since {_REFUSED[field]}")
