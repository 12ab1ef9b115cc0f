"""What a session group needs from a backend."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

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
