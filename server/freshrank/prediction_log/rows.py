"""What the request path hands to the writer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from freshrank.checkpoints.storage.store import Store
from freshrank.config.model import ModelSettings
from freshrank.service.top_k import TopK
from session_group.plan import Port
from session_group.tensors import Tensor


@dataclass(frozen=True, eq=False)
class LogSetup:
    """How the requests of one export are logged."""

    store: Store  # the model's own folder of the log
    settings: ModelSettings
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(port.name for port in self.inputs)


class SentKeys(NamedTuple):
    """Inputs that only held keys of feature sets, and the request as it was sent, which has them."""

    names: set[str]
    layout_key: bytes
    data: bytes


class Row(Struct, gc=False):
    """An answered request. It refers to the request's own bytes, and keeps no version alive."""

    setup: LogSetup
    request_id: str
    time: float  # when it arrived, in seconds since the Unix epoch
    version: int
    feature_versions: tuple[tuple[str, int], ...]
    route: str
    shadow: bool
    layout_key: bytes
    data: bytes
    results: list[Tensor]
    top: TopK | None  # still to be applied to `results`
    size: int  # what it counts against the queue's limit, in bytes
    keys: SentKeys | None = None
