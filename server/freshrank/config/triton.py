"""A Triton model's `config.pbtxt`: what applies becomes model settings, and the rest is named."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from freshrank.config.model import MAX_CONFIG_BYTES
from freshrank.config.pbtxt import Message, parse_pbtxt
from freshrank.config.reshapes import Reshape, Reshapes
from freshrank.files.text import decode_text
from session_group.errors import SettingsError
from session_group.tensors import MAX_RANK, Shape, quote

TRITON_CONFIG = "config.pbtxt"

_MOST = {"max_batch_rows": 2**20, "max_queued_requests": 2**20, "retained_versions": 64}
# Settings that describe one placement together: if the user gives any of them, none is taken from Triton's.
_PLACEMENT = {"backend", "gpus", "cpusets"}
_AS_WE_SERVE = {"platform": "onnxruntime_onnx", "backend": "onnxruntime", "default_model_filename": "model.onnx"}
# Sections that we read from. Any other is named even when empty, since `sequence_batching {}` says something.
_READ = {"input", "output", "reshape", "instance_group", "version_policy", "latest", "parameters"}
_READ |= {"dynamic_batching", "default_queue_policy"}
_MAX_NAMED = 64


class TritonConfig(NamedTuple):
    values: dict[str, Any]
    ignored: list[str]
    reshapes: Reshapes

    def describe(self) -> str:
        settings = [f"{name}={value}" for name, value in self.values.items()]
        if count := len(self.reshapes.inputs) + len(self.reshapes.outputs):
            settings.append(f"reshape for {count} of the tensors")
        taken = ", ".join(settings) or "nothing"
        more = f" and {len(self.ignored) - _MAX_NAMED} more" * (len(self.ignored) > _MAX_NAMED)
        return f"took {taken}; ignored {', '.join(self.ignored[:_MAX_NAMED]) or 'nothing'}{more}"


def read_triton_config(data: bytes, where: str, given: Collection[str], gpu_usable: bool) -> TritonConfig:
    """`given` names the settings that the user made elsewhere, which win."""
    if len(data) > MAX_CONFIG_BYTES:
        raise SettingsError(f"{where} is over the limit of {MAX_CONFIG_BYTES} bytes")
    try:
        config = parse_pbtxt(decode_text(data))
        # Each step removes the fields that it uses, so what is left at the end was ignored.
        values, notes = _limits(config), list[str]()
        batch_axis = (-1,) if values["max_batch_rows"] else ()
        reshapes = Reshapes(_reshapes(config, "input", batch_axis), _reshapes(config, "output", batch_axis))
        if not _PLACEMENT & set(given):
            values |= _placement(config, gpu_usable, notes)
    except ValueError as error:
        raise SettingsError(f"{where} cannot be read: {error}") from None
    config.pop("name", None)
    for field, usual in _AS_WE_SERVE.items():
        if config.get(field) == [usual]:
            del config[field]
    ignored = [*dict.fromkeys([*notes, *_fields(config)])]
    return TritonConfig(
        {name: value for name, value in values.items() if value and name not in given}, ignored, reshapes
    )


def _limits(config: Message) -> dict[str, Any]:
    values: dict[str, Any] = {"max_batch_rows": _number(config, "max_batch_size")}
    for policy in _messages(config, "version_policy"):
        if policy.pop("all", None):
            values["retained_versions"] = _MOST["retained_versions"]
        for latest in _messages(policy, "latest"):
            values["retained_versions"] = _number(latest, "num_versions")
    for batching in _messages(config, "dynamic_batching"):
        for queue in _messages(batching, "default_queue_policy"):
            values["max_queued_requests"] = _number(queue, "max_queue_size")
            if queue.get("timeout_action", ["REJECT"]) == ["REJECT"]:
                queue.pop("timeout_action", None)
                values["latency_target_ms"] = _number(queue, "default_timeout_microseconds") / 1000
    for parameter in _messages(config, "parameters"):
        key, value = (parameter.pop("key", None) or [""])[0], (_messages(parameter, "value") or [{}])[0]
        parameter.clear()
        if key == "intra_op_thread_count":
            values["threads"] = _number({key: value.get("string_value", [])}, key)
        else:
            parameter[quote(str(key))] = [""]
    return {name: min(value, _MOST.get(name, value)) for name, value in values.items()}


def _placement(config: Message, gpu_usable: bool, notes: list[str]) -> dict[str, Any]:
    """One model runs on one kind of device here, so GPU groups win where there is a GPU."""
    on_cpu, on_gpu = list[Message](), list[Message]()
    for group in _messages(config, "instance_group"):
        kind = group.pop("kind", ["KIND_AUTO"])
        group.pop("name", None)
        if kind == ["KIND_GPU"] and not gpu_usable:
            notes.append("instance_group of KIND_GPU (no GPU is in use, so it runs on the CPU)")
            group.clear()
        else:
            (on_cpu if kind == ["KIND_CPU"] or not gpu_usable else on_gpu).append(group)
    if not on_gpu:
        sessions = sum(_number(group, "count") for group in on_cpu)
        return {"backend": "cpu", "sessions": sessions} if on_cpu else {}
    if on_cpu:
        notes.append("instance_group of KIND_CPU (the model runs on GPUs)")
    gpus, sessions = set[int](), 0
    for group in on_gpu:
        listed = [_number({"gpus": [gpu]}, "gpus") for gpu in group.pop("gpus", [])]
        gpus, sessions = gpus | set(listed), sessions + max(1, _number(group, "count")) * max(1, len(listed))
    return {"gpus": sorted(gpus), "sessions": sessions}


def _reshapes(config: Message, role: str, batch_axis: Shape) -> dict[str, Reshape]:
    """Otherwise names, types and shapes come from the export."""
    found = {}
    for port in _messages(config, role):
        name, dims = str((port.pop("name", None) or [""])[0]), port.pop("dims", [])
        port.pop("data_type", None)
        for inner in _messages(port, "reshape"):
            found[name] = Reshape(batch_axis + _shape(dims), batch_axis + _shape(inner.pop("shape", [])))
            if not found[name].keeps_size:
                raise ValueError(f"{role} {quote(name)}: its dims and its reshape differ in size")
    return {name: reshape for name, reshape in found.items() if reshape.wire != reshape.export}


def _shape(sizes: list[str | Message]) -> Shape:
    if len(sizes) >= MAX_RANK:
        raise ValueError(f"a shape has {len(sizes)} axes; the limit is {MAX_RANK - 1}")
    return tuple(-1 if size == "-1" else _number({"dims": [size]}, "dims") for size in sizes)


def _messages(message: Message, field: str) -> list[Message]:
    values = message.get(field, [])
    if not all(isinstance(value, dict) for value in values):
        raise ValueError(f"{field} takes fields in braces")
    return [value for value in values if isinstance(value, dict)]


def _number(message: Message, field: str) -> int:
    """Removes the field. As in Triton, 0 stands for one that is not set."""
    value = (message.pop(field, None) or ["0"])[-1]
    if not (isinstance(value, str) and value.isdecimal() and len(value) <= 18):
        raise ValueError(f"{field} must be a whole number, not {quote(str(value))}")
    return int(value)


def _fields(message: Message, path: str = "") -> Iterator[str]:
    """The fields that are left, two levels deep."""
    for name, values in message.items():
        for value in values:
            if isinstance(value, dict) and value and not path:
                yield from _fields(value, f"{name}.")
            elif isinstance(value, str) or name not in _READ or any(_fields(value, path)):
                yield path + name
