"""The parameters of `top_k` that hold a mapping. gRPC's parameters are scalars, so there it is written as JSON."""

import math
from typing import Any

import msgspec

from freshrank.service.blend import MAX_HEADS
from freshrank.service.top_k import Condition
from session_group.errors import InvalidRequestError
from session_group.tensors import quote

MAX_CONDITIONS, MAX_FILTER_VALUES = 16, 1024
_MAX_TEXT = 2**16


def read_weights(given: Any) -> tuple[tuple[str, float], ...]:
    weights = _mapping("top_k_weights", given, '{"click": 1, "buy": 5}', MAX_HEADS)
    for name, weight in weights.items():
        if not _is_number(weight):
            raise InvalidRequestError(
                f"parameter top_k_weights: the weight of {quote(name)} is {_shown(weight)}, not a finite number"
            )
    return tuple((name, float(weight)) for name, weight in weights.items())


def read_filter(given: Any) -> tuple[Condition, ...]:
    example = '{"in_stock": 1, "genre": [3, 7], "price": {"max": 20}}'
    conditions = _mapping("candidates_filter", given, example, MAX_CONDITIONS)
    return tuple(_condition(column, wanted) for column, wanted in conditions.items())


def _condition(column: str, wanted: Any) -> Condition:
    is_range = isinstance(wanted, dict) and wanted and wanted.keys() <= {"min", "max"}
    values = list(wanted.values()) if is_range else wanted if isinstance(wanted, list) else [wanted]
    if len(values) > MAX_FILTER_VALUES:
        raise InvalidRequestError(
            f"parameter candidates_filter: {quote(column)} has {len(values)} values; the limit is {MAX_FILTER_VALUES}"
        )
    for value in values:
        if not (isinstance(value, str | bool) or _is_number(value)):
            raise InvalidRequestError(
                f"parameter candidates_filter: {quote(column)} is compared with {_shown(value)}; give a number, a "
                'string, a list of them, or a range such as {"min": 1, "max": 5}'
            )
    return (
        Condition(column, None, wanted.get("min"), wanted.get("max")) if is_range else Condition(column, tuple(values))
    )


def _mapping(name: str, given: Any, example: str, most: int) -> dict[str, Any]:
    value = {} if given is None or given == "" else given
    if isinstance(value, str):
        if len(value) > _MAX_TEXT:
            raise InvalidRequestError(f"parameter {name} has {len(value)} characters; the limit is {_MAX_TEXT}")
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError, msgspec.DecodeError):
            value = None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"parameter {name}: {_shown(given)} is not a JSON object such as {example}")
    if len(value) > most:
        raise InvalidRequestError(f"parameter {name} has {len(value)} entries; the limit is {most}")
    return value


def _is_number(value: Any) -> bool:
    return -(2**63) <= value < 2**63 if type(value) is int else type(value) is float and math.isfinite(value)


def _shown(value: Any) -> str:
    return quote(str(value)[:40])
