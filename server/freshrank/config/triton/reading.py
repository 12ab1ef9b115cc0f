"""Reads a `config.pbtxt` into model settings, and into what only a Triton model has."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from freshrank.config.triton.choice import MAX_VERSIONS, take_choice
from freshrank.config.triton.leftovers import unused_fields
from freshrank.config.triton.pbtxt import Message, messages, parse_pbtxt, take_enum, take_flag, take_number, take_text
from freshrank.config.triton.placement import Machine, take_placement
from freshrank.config.triton.tensors import Declared, take_declared
from freshrank.files.text import decode_text
from session_group.errors import SettingsError
from session_group.scheduling.rules import QueuePolicy, QueueRules
from session_group.tensors import quote

MAX_LABEL_BYTES = 2**24
_MOST = {"max_batch_rows": 2**20, "max_queued_requests": 2**20, "retained_versions": MAX_VERSIONS, "threads": 1024}
_MAX_NAMED = 64


@dataclass(frozen=True)
class TritonModel:
    """What a `config.pbtxt` says that no setting does."""

    max_batch_size: int | None = None  # None if Triton would work it out from the export
    inputs: Mapping[str, Declared] = field(default_factory=dict)
    outputs: Mapping[str, Declared] = field(default_factory=dict)
    labels: Mapping[str, list[str]] = field(default_factory=dict)  # by output
    queue_rules: QueueRules | None = None

    @property
    def label_files(self) -> list[str]:
        return [output.label_file for output in self.outputs.values() if output.label_file]


class TritonConfig(NamedTuple):
    values: dict[str, Any]
    unused: list[str]  # fields that cannot change an answer, each with the reason
    model: TritonModel

    def describe(self) -> str:
        taken = ", ".join(f"{name}={value}" for name, value in self.values.items()) or "no settings"
        more = f"; and {len(self.unused) - _MAX_NAMED} more" * (len(self.unused) > _MAX_NAMED)
        return f"took {taken}" + f"; ignored {'; '.join(self.unused[:_MAX_NAMED])}{more}" * bool(self.unused)


def read_triton_config(
    data: bytes, folder: str, given: Collection[str], machine: Machine, read: Callable[[str, int], bytes]
) -> TritonConfig:
    """`given` names the settings that the user made elsewhere, which win. `read` gives the start of a file."""
    try:
        config, unused = parse_pbtxt(data), list[str]()
        # Each step removes the fields that it uses, and what is left is judged at the end.
        values = _take_retention(config, len(take_choice(config).versions))
        stated, rows = "max_batch_size" in config, take_number(config, "max_batch_size")
        inputs, outputs = (take_declared(config, role, rows > 0) for role in ("input", "output"))
        max_batch_size = rows if stated or inputs else None
        values |= {"max_batch_rows": rows} | take_placement(config, machine, given, unused)
        values |= _take_parameters(config, unused)
        rules = _take_queue_rules(config, values, unused)
        if (name := take_text(config, "name")) not in ("", folder.rpartition("/")[2]):
            unused.append(f"name {quote(name)} (a model is called by its folder's name)")
        if not machine.gpus and len(config.pop("cc_model_filenames", [])):
            unused.append("cc_model_filenames (no GPU is in use)")
        unused += unused_fields(config)
        labels = {name: _labels(one.label_file, read) for name, one in outputs.items() if one.label_file}
    except ValueError as error:
        raise SettingsError(f"{folder}/config.pbtxt cannot be used: {error}") from None
    values = {name: min(value, _MOST[name]) if name in _MOST else value for name, value in values.items() if value}
    if max_batch_size == 0:
        values["batching"] = False
    return TritonConfig(
        {name: value for name, value in values.items() if name not in given},
        list(dict.fromkeys(unused)),
        TritonModel(max_batch_size, inputs, outputs, labels, rules),
    )


def _take_retention(config: Message, specific: int) -> dict[str, Any]:
    count = specific
    for policy in messages(config, "version_policy"):
        count = MAX_VERSIONS if messages(policy, "all") else count
        for latest in messages(policy, "latest"):
            count = take_number(latest, "num_versions")
    return {"retained_versions": count}


def _take_parameters(config: Message, unused: list[str]) -> dict[str, Any]:
    """Those of Triton's ONNX Runtime backend choose threads, memory and kernels."""
    values = {}
    for parameter in messages(config, "parameters"):
        key, texts = take_text(parameter, "key"), [take_text(v, "string_value") for v in messages(parameter, "value")]
        if key != "intra_op_thread_count":
            unused.append(f"parameter {quote(key)} (it has no counterpart)")
        elif threads := take_number({key: [*texts]}, key):
            values["threads"] = threads
    return values


def _take_queue_rules(config: Message, values: dict[str, Any], unused: list[str]) -> QueueRules | None:
    rules = None
    for batching in messages(config, "dynamic_batching"):
        levels, usual = take_number(batching, "priority_levels"), take_number(batching, "default_priority_level")
        if levels and not 1 <= usual <= levels:
            raise ValueError(f"default_priority_level must be from 1 to priority_levels, {levels}, not {usual}")
        if take_flag(batching, "preserve_ordering"):
            unused.append("preserve_ordering (--triton-compatible keeps a stream's replies in order, ids or not)")
        policy = _take_policy(batching, "default_queue_policy", unused)
        entries = messages(batching, "priority_queue_policy")
        by_level = {take_number(entry, "key"): _take_policy(entry, "value", unused) for entry in entries}
        if by_level and not levels:
            unused.append("priority_queue_policy (priority_levels is not set)")
        if not levels:
            values["max_queued_requests"], policy, by_level = policy.max_size, policy._replace(max_size=0), {}
        rules = QueueRules(policy, levels, usual, by_level) if levels or policy != QueuePolicy() else None
    return rules


def _take_policy(message: Message, field: str, unused: list[str]) -> QueuePolicy:
    policy = QueuePolicy()
    for given in messages(message, field):
        policy = QueuePolicy(max_size=take_number(given, "max_queue_size"))
        wait_s = take_number(given, "default_timeout_microseconds") / 1e6 or policy.max_wait_s
        may_shorten = take_flag(given, "allow_timeout_override")
        if take_enum(given, "timeout_action", "REJECT", "DELAY") == "DELAY":
            unused.append("timeout_action DELAY (a request that has waited long keeps its place)")
        else:
            policy = policy._replace(max_wait_s=wait_s, request_may_shorten=may_shorten)
    return policy


def _labels(name: str, read: Callable[[str, int], bytes]) -> list[str]:
    if len(data := read(name, MAX_LABEL_BYTES + 1)) > MAX_LABEL_BYTES:
        raise ValueError(f"the label file {quote(name)} is over the limit of {MAX_LABEL_BYTES} bytes")
    return decode_text(data).replace("\r\n", "\n").split("\n")
