"""One version of a model, as a batch sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from session_group.tables.store import View
from session_group.tensors import Array

if TYPE_CHECKING:
    from session_group.tables.remote.version import RemoteVersion


@dataclass(eq=False)
class Version:
    """Nothing that a batch reads changes once the version can be asked for."""

    number: int
    view: View
    originals: Mapping[str, Array]  # the export's weights that the dense graph needs
    weights: Mapping[str, Array]  # as the dense graph takes them
    dense: Any = None  # the backend's form of `weights`
    judged_rows: Mapping[str, Array] = field(default_factory=dict)  # FP32 copies of those the accuracy gate reads
    unjudged: float = 0  # the share of them that has changed since it last ran
    scores: list[dict[str, Array] | None] = field(default_factory=list)  # for the guards' samples
    item_stamp: int = 0  # equal for a group's versions in which the item's side has the same weights, rows and keys
    remote: "RemoteVersion | None" = None  # replaced, by one with the same values, as the store moves on
    # The requests that are pinned to it. Nothing that it reaches is reused or freed while there are any.
    pins: set[object] = field(default_factory=set)
