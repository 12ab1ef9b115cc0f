"""What a session group needs from a backend."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from session_group.plan import ItemSide
from session_group.tables.pool import Mirror
from session_group.tables.store import Table
from session_group.tables.version import Version
from session_group.tensors import Array

HOST_PART = "/host"


class Feeds(NamedTuple):
    """The dense graph's inputs for one batch. The arrays are the session's buffers, and change with the next."""

    arrays: dict[str, Array]
    rows: int
    users: int


class Executor(Protocol):
    """One session's part of a backend, used by that session's thread alone."""

    # Which copy of the tables it reads. At 0, the host's, it is fed each block's views. Otherwise it is fed, under
    # each block's name, the addresses of the rows in its own copy, and under that name and HOST_PART the values from
    # the tables that it does not hold.
    place: int

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        """Does now whatever building and capturing it will ever do."""

    def run(self, version: Version, feeds: Feeds) -> list[Array]: ...

    def describe(self) -> str: ...


class PartExecutor:
    """Runs a dense graph that is cut at the item's side. Every batch passes the cut, with or without a store."""

    place = 0

    def __init__(self, side: ItemSide, item: Executor, rest: Executor, one_user: Executor | None = None) -> None:
        self._side, self.item, self.rest, self.one_user = side, item, rest, one_user

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        for feeds in samples:
            self.run(version, feeds)

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        side, (arrays, rows, users) = self._side, feeds
        kept = self.item.run(version, Feeds({name: arrays[name] for name in side.item.inputs}, rows, users))
        arrays = arrays | dict(zip(side.kept, kept, strict=True))
        return self.rest.run(version, Feeds({name: arrays[name] for name in side.rest.inputs}, rows, users))

    def describe(self) -> str:
        return self.rest.describe()


class Backend(Protocol):
    @property
    def mirrors(self) -> Sequence[Mirror]: ...

    @property
    def tolerance(self) -> float:
        """How far its answers may be from ONNX Runtime's on a CPU."""

    def free_device_bytes(self) -> int | None:
        """The least that any of its GPUs has free; None without one."""

    def prepare(self, weights: Mapping[str, Array]) -> Any:
        """One version's dense weights, ready for any executor. It is called off the request path."""

    def open(self, session: int, tables: Mapping[str, Table]) -> Executor:
        """Called on the session's thread."""
