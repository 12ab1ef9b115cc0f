"""Settings' values as people write them: in a YAML file, or after `--set`."""

import re
from typing import Any

import yaml

# PyYAML lets Python's own errors out for a value that does not fit its type, such as the date 2024-13-45.
YAML_ERRORS = (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, RecursionError)
_MAX_CPU = 4095
_RANGE = re.compile(r"(\d+)(?:\s*-\s*(\d+))?")
_ITEM = re.compile(r"(?:\[(?:\[[^\[\]]*\]|[^\[\]])*\]|[^,])+")  # up to a comma that is outside brackets
_QUANTITY = re.compile(r"([0-9][0-9_]*\.?[0-9]*(?:e[+-]?[0-9]+)?)\s*([a-zµ]*)")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "us": 0.001, "µs": 0.001}


def flag_value(text: str) -> Any:
    """YAML if it is that, and otherwise the text itself: `*_id` is a pattern, not an alias."""
    if "*" not in text or text.lstrip().startswith(("{", "[", '"', "'")):
        try:
            return yaml.safe_load(text)
        except YAML_ERRORS:
            pass
    text = text.strip()
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def word(value: Any) -> Any:
    return re.sub(r"[-\s]", "_", value.strip().lower()) if isinstance(value, str) else value


def names(value: Any) -> Any:
    """A list, or one text with commas."""
    if isinstance(value, str):
        return [part.strip() for part in _ITEM.findall(value) if part.strip()]
    items = [value] if isinstance(value, int) else value
    return [str(item) if type(item) is int else item for item in items] if isinstance(items, list) else value


def numbers(value: Any) -> Any:
    """`3`, `0-3,8` or a list of such."""
    if value is None:
        return []
    found: list[int] = []
    for part in ",".join(map(str, value if isinstance(value, list | tuple) else [value])).split(","):
        if part.strip():
            match = _RANGE.fullmatch(part.strip())
            if not match or not int(match[1]) <= int(match[2] or match[1]) <= _MAX_CPU:
                raise ValueError(f"write numbers up to {_MAX_CPU} and rising ranges, such as 0-3,8")
            found.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
    return list(dict.fromkeys(found))


def number_sets(value: Any) -> Any:
    """`0-3;4-7`, or a list with one item for each set."""
    parts = value if isinstance(value, list | tuple) else str("" if value is None else value).split(";")
    return [found for part in parts if (found := numbers(part))]


def by_input(value: Any) -> Any:
    """A mapping from patterns of input names, or one value for every input."""
    if isinstance(value, dict):
        return {str(pattern): word(choice) for pattern, choice in value.items()}
    return {} if value is None else {"*": word(value)}


def byte_count(value: Any) -> Any:
    return round(_quantity(value, _BYTES, "512MiB or 2GB")) if isinstance(value, str) else value


def milliseconds(value: Any) -> Any:
    return _quantity(value, _MILLISECONDS, "50ms or 0.2s") if isinstance(value, str) else value


def fraction(value: Any) -> Any:
    """`0.1` or `10%`."""
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


def _quantity(text: str, units: dict[str, Any], example: str) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in units or (amount := float(match[1]) * float(units[match[2]])) > 1e30:
        raise ValueError(f"write a number with a unit, such as {example}")
    return amount
