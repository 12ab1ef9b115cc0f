"""A request's own parameters, which mean the same on both transports. Unknown ones are left for routes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import structs

from freshrank.api.ranking_parameters import read_filter, read_weights
from freshrank.service.interface import MAX_TRACE_HEADER_BYTES, MIN_VERSION_OF, Call, TraceHeaders
from freshrank.service.top_k import TopK
from session_group.errors import InvalidRequestError
from session_group.tensors import quote

# Callers repeat their parameters, so short ones are remembered by their bytes: apart from the layout, which a
# timeout that differs from call to call must not push out.
CACHED = 256
MAX_CACHED_BYTES = 512
_LARGEST = 2**63 - 1
_READ_HERE = {
    "timeout",
    "priority",
    "min_version",
    "traffic",
    "top_k",
    "top_k_output",
    "top_k_column",
    "top_k_weights",
    "candidates",
    "candidates_filter",
    "binary_data_output",
}


class Parameters(NamedTuple):
    timeout_s: float = math.inf
    priority: int = 0
    min_version: int = 0
    benchmark: bool = False
    top: TopK | None = None
    binary_output: bool = False  # HTTP only
    others: dict[str, str] | None = None

    @property
    def defers_layout(self) -> bool:
        """Whether inputs that the model would refuse by themselves may still be right."""
        return self.min_version > 0 or bool(self.top and self.top.candidates)

    def apply(self, call: Call, triton_compatible: bool = False) -> None:
        if triton_compatible:
            call.timeout_s = self.timeout_s
        else:
            call.deadline = min(call.deadline, call.received + self.timeout_s)
        call.priority, call.min_version, call.benchmark = self.priority, self.min_version, self.benchmark
        call.parameters = self.others
        if call.version is not None and call.version < self.min_version:
            raise InvalidRequestError(f"parameter min_version: {self.min_version} is above the version asked for")
        if (top := self.top) is not None:
            if call.classes:
                raise InvalidRequestError("parameter top_k chooses rows, so it cannot go with classification")
            call.top = structs.replace(top, chosen=call.outputs)
            call.outputs = call.top.outputs_to_run()


def read_parameters(values: Mapping[str, Any]) -> Parameters:
    top = _top(values)
    traffic = values.get("traffic")
    if traffic is not None and (traffic := str(traffic).strip().lower()) not in ("benchmark", "live", ""):
        raise _wrong("traffic", traffic, '"benchmark" or "live"')
    binary = values.get("binary_data_output")
    if binary is not None and (binary := str(binary).lower()) not in ("true", "false", "1", "0"):
        raise _wrong("binary_data_output", binary, "true or false")
    return Parameters(
        (_whole(values, "timeout", 0) or math.inf) / 1e6,
        _whole(values, "priority", 0) or 0,
        _whole(values, "min_version", 0) or 0,
        traffic == "benchmark",
        top,
        binary in ("true", "1"),
        others=_others(values) or None,
    )


def read_classes(parameters_by_output: Mapping[str, Mapping[str, Any]]) -> dict[str, int] | None:
    """For each output that is to be classified, the number of classes."""
    counts = {name: _whole(values, "classification", 0) for name, values in parameters_by_output.items()}
    return {name: count for name, count in counts.items() if count} or None


def trace_headers(headers: Mapping[bytes, bytes]) -> TraceHeaders | None:
    """A header over the limit counts as absent."""
    given = headers.get(b"traceparent", b""), headers.get(b"tracestate", b"")
    parent, state = (value if len(value) <= MAX_TRACE_HEADER_BYTES else b"" for value in given)
    return (parent, state) if parent else None


def _top(values: Mapping[str, Any]) -> TopK | None:
    k, column = _whole(values, "top_k", 1), _whole(values, "top_k_column", 0)
    output, key = values.get("top_k_output"), values.get("candidates")
    if not isinstance(output, str | None):
        raise _wrong("top_k_output", output, "the name of an output")
    if not isinstance(key, str | None):
        raise _wrong("candidates", key, 'the name of a feature set\'s key, such as "item_id"')
    weights, conditions = read_weights(values.get("top_k_weights")), read_filter(values.get("candidates_filter"))
    if conditions and not key:
        raise InvalidRequestError("parameter candidates_filter needs the parameter candidates")
    given = {"top_k_output": output, "top_k_column": column is not None, "top_k_weights": weights, "candidates": key}
    if k is None and (name := next(filter(given.get, given), None)):
        raise InvalidRequestError(f"parameter {name} needs the parameter top_k")
    if weights and (output or column is not None):
        raise InvalidRequestError(
            "parameter top_k_weights ranks by a blend, so leave out top_k_output and top_k_column"
        )
    return None if k is None else TopK(k, output or None, column, (), weights, key or "", conditions)


def _others(values: Mapping[str, Any]) -> dict[str, str]:
    """Any may be a route's `split_by`. A whole number has one text, however it was sent."""
    others = {}
    for name, value in values.items():
        if name.startswith(MIN_VERSION_OF):
            others[name] = str(_whole(values, name, 0) or 0)
        elif name not in _READ_HERE and isinstance(value, str | int | float):
            others[name] = str(int(value) if isinstance(value, int) or _is_whole_float(value) else value)
    return others


def _is_whole_float(value: object) -> bool:
    return type(value) is float and value.is_integer()


def _whole(values: Mapping[str, Any], name: str, least: int) -> int | None:
    """Tools that take parameters from a command line send numbers as text."""
    value = number = values.get(name)
    if value is None:
        return None
    digits = type(value) is str and len(value) <= 20 and value.strip().isdecimal()
    if digits or _is_whole_float(value):
        number = int(value)
    if type(number) is not int or number < least:
        raise _wrong(name, value, f"a whole number of {'microseconds, ' * (name == 'timeout')}at least {least}")
    return min(number, _LARGEST)


def _wrong(name: str, value: object, wanted: str) -> InvalidRequestError:
    return InvalidRequestError(f"parameter {name}: {quote(str(value)[:40])} is not {wanted}")
