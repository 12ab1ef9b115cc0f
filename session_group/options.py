"""What can be chosen about a session group."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import quote

BackendName: TypeAlias = Literal["cpu", "cuda", "tensorrt"]
UnknownIds: TypeAlias = Literal["error", "zeros", "default"]
Selection: TypeAlias = Literal["least_busy", "round_robin", "by_connection"]
Tier: TypeAlias = Literal["auto", "gpu", "ram", "disk", "remote"]
FEATURE_TABLES = "features/"  # in `table_tiers`, this and a key name a feature set
_T = TypeVar("_T")


class Fill(NamedTuple):
    """Where an input that is left out comes from: a column of the feature set `key`, for the keys in the input `by`.

    In the setting `feature_inputs`, `column` defaults to the input's own name and `by` to `key`.
    """

    key: str
    column: str = ""
    by: str = ""


@dataclass(frozen=True)
class GroupOptions:
    backend: BackendName = "cpu"
    sessions: int | None = None
    threads: int | None = None
    cpusets: tuple[tuple[int, ...], ...] = ()
    gpus: tuple[int, ...] = ()
    cores: int = 1  # what the defaults above may fill
    load_threads: int = 1  # that copy the tables in
    selection: Selection = "least_busy"
    max_batch_rows: int = 1024
    max_batch_bytes: int = 2**30
    max_request_rows: int = 2**20
    max_queued_requests: int = 4096
    max_queue_s: float = 1
    max_batch_s: float = 60
    latency_target_ms: float | None = None
    unknown_ids: Mapping[str, UnknownIds] = field(default_factory=dict)  # by pattern of input names
    default_row: Mapping[str, int] = field(default_factory=dict)
    padding_key: Mapping[str, int | str] = field(default_factory=dict)
    padding_row: Mapping[str, int] = field(default_factory=dict)
    pad_inputs: Mapping[str, int | float | str] = field(default_factory=dict)
    pad_lengths: tuple[int, ...] = (16, 32, 64, 128)
    feature_inputs: Mapping[str, Fill] = field(default_factory=dict)
    item_store_bytes: int = 2**28
    top_k_weights: Mapping[str, float] = field(default_factory=dict)  # by head
    top_k_blend: Literal["sum", "product"] = "sum"
    max_score_drift: float | None = None
    memory_budget_bytes: int | None = None
    gpu_memory_budget_bytes: int | None = None
    table_tiers: Mapping[str, Tier] = field(default_factory=dict)  # by pattern of table names
    hot_rows_bytes: int = 2**28
    state_dir: Path | None = None
    cache_dir: Path | None = None
    tf32: bool = True
    cuda_graphs: bool = True
    tensorrt_min_nodes: int = 3
    tensorrt_excluded_ops: tuple[str, ...] = ()
    tensorrt_workspace_bytes: int = 2**30


def check_patterns(setting: str, patterns: Iterable[str], noun: str, names: Sequence[str]) -> None:
    for pattern in patterns:
        if pattern != "*" and not any(matches(name, pattern) for name in names):
            raise SettingsError(f"setting {setting}: no {noun} matches {quote(pattern)}; {nearest(pattern, names)}")


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def choice_for(choices: Mapping[str, _T], name: str, default: _T) -> _T:
    """The choice under a name itself, else under the longest pattern that matches it."""
    patterns = [pattern for pattern in choices if matches(name, pattern)]
    return choices[name if name in choices else max(patterns, key=len)] if patterns else default
