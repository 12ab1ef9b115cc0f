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
    # each block's name, the addresses of the rows in its own copy (row numbers, for a table that it caches), and under
    # that name and HOST_PART the values from the other tables.
    place: int

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        """Does now whatever building and capturing it will ever do."""

    def run(self, version: Version, feeds: Feeds) -> list[Array]: ...

    def describe(self) -> str: ...


class PartExecutor:
    """Runs a dense graph that is cut at the item's side. Every batch passes the cut, with or without a store."""

    def __init__(
        self,
        side: ItemSide,
        item: Executor,
        rest: Executor,
        one_user: Executor | None = None,
        *,
        feeds: Sequence[Sequence[str]] = (),
    ) -> None:
        """`feeds` names what each of the three is fed, if that is not its graph's inputs."""
        self._side, self.item, self.rest, self.one_user, self.place = side, item, rest, one_user, rest.place
        own = side.item.inputs, side.rest.inputs, side.one_user.inputs if side.one_user else ()
        self.item_feeds, self.rest_feeds, self.one_user_feeds = feeds or own

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        self.item.warm(version, [self._for_item(feeds) for feeds in samples])
        self.rest.warm(version, [self._for_rest(version, feeds) for feeds in samples])

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        return self.rest.run(version, self._for_rest(version, feeds))

    def _for_item(self, feeds: Feeds) -> Feeds:
        return Feeds({name: feeds.arrays[name] for name in self.item_feeds}, feeds.rows, feeds.users)

    def _for_rest(self, version: Version, feeds: Feeds) -> Feeds:
        arrays = feeds.arrays | dict(zip(self._side.kept, self.item.run(version, self._for_item(feeds)), strict=True))
        return Feeds({name: arrays[name] for name in self.rest_feeds}, feeds.rows, feeds.users)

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
