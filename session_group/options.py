"""What can be chosen about a session group."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias, TypeVar

UnknownIds: TypeAlias = Literal["error", "zeros", "default"]
Selection: TypeAlias = Literal["least_busy", "round_robin", "by_connection"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class GroupOptions:
    backend: Literal["cpu", "cuda"] = "cpu"
    sessions: int | None = None
    threads: int | None = None
    cpusets: tuple[tuple[int, ...], ...] = ()
    gpus: tuple[int, ...] = ()
    cores: int = 1  # what the defaults above may fill
    selection: Selection = "least_busy"
    max_batch_rows: int = 1024
    max_request_rows: int = 2**20
    max_queued_requests: int = 4096
    unknown_ids: Mapping[str, UnknownIds] = field(default_factory=dict)  # by pattern of input names
    default_row: Mapping[str, int] = field(default_factory=dict)
    max_score_drift: float | None = None
    memory_budget_bytes: int | None = None


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def for_input(choices: Mapping[str, _T], name: str, default: _T) -> _T:
    """The choice under an input's own name, else under the longest pattern that matches it."""
    patterns = [pattern for pattern in choices if matches(name, pattern)]
    return choices[name if name in choices else max(patterns, key=len)] if patterns else default
