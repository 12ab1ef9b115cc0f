"""A config.yaml with some settings changed, and the user's other settings and comments as they were.

Whole lines are replaced, since a round-trip YAML library drops the comments that follow a replaced list.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from freshrank.config import notation
from freshrank.config.model import parse_config
from session_group.errors import SettingsError


def with_values(text: str, values: Mapping[str, Any]) -> str:
    """A file whose lines cannot be edited one by one, such as a JSON object, is written anew."""
    wanted = parse_config(text.encode(), "config.yaml") | dict(values)
    with suppress(SettingsError, yaml.YAMLError):
        if parse_config((edited := _edited(text, values)).encode(), "config.yaml") == wanted:
            return edited
    return _dump(wanted)


def _edited(text: str, values: Mapping[str, Any]) -> str:
    text, root = text.replace("\r\n", "\n"), yaml.compose(text, yaml.SafeLoader)
    lines, dropped = text.rstrip("\n").split("\n") if text.strip() else [], set[int]()
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if notation.word(str(key.value)) in values:
            # A block ends where the next key starts, so its last line is that of its last item.
            while isinstance(value, yaml.CollectionNode) and not value.flow_style:
                value = value.value[-1][1] if isinstance(value, yaml.MappingNode) else value.value[-1]
            dropped.update(range(key.start_mark.line, value.end_mark.line + 1))
    kept = "".join(f"{line}\n" for number, line in enumerate(lines) if number not in dropped)
    return f"{kept}# Chosen by `freshrank sweep --best`.\n{_dump(values)}"


def _dump(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True) if values else ""
