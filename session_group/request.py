"""A request on its way through a session group."""

import math
from collections.abc import Callable
from typing import Any

from session_group.errors import FreshrankError
from session_group.tensors import Tensor

Sink = Callable[[list["Request"]], None]


class Request:
    """What the caller asks and, once its sink is called, the answer.

    A sink is called on a session's thread or through `defer`, never from within `submit`. It is called once a batch,
    with all of that batch's requests that name it (by equality). It must be quick and must not raise. By then a request
    has either `error`, or `results` and `version`.

    Under `SessionGroup.submit_all`, `data` may be a `memoryview`. It is not read once the sink is called.
    """

    __slots__ = (
        "abandoned",
        "arrays",
        "batch_rows",
        "binding",
        "catalogue",
        "compute_s",
        "connection",
        "context",
        "data",
        "deadline",
        "defer",
        "error",
        "features",
        "fetched",
        "item_rows",
        "layout_key",
        "lookup_s",
        "outputs",
        "owned",
        "packed",
        "pinned",
        "priority",
        "queue_s",
        "results",
        "sink",
        "start_by",
        "strings",
        "submitted",
        "timeout_s",
        "top",
        "version",
    )

    def __init__(
        self,
        layout_key: bytes,
        data: bytes,
        sink: Sink,
        context: Any = None,
        outputs: tuple[str, ...] = (),
        version: int | None = None,
        connection: int = 0,
    ) -> None:
        self.layout_key = layout_key
        self.data = data
        self.sink = sink
        self.context = context  # the caller's own, untouched
        self.outputs = outputs  # empty means all
        self.version = version  # None means the newest
        self.connection = connection
        self.deadline = math.inf  # by `time.monotonic`
        self.timeout_s = math.inf  # for a session to take it, if the queue's rules let a request say so
        self.priority = 0  # 1 is the highest, and 0 means the usual one
        self.abandoned = False  # any thread may set it, once nobody waits for the answer
        # A caller on an event loop may give its `call_soon`. A tiny request then runs, and is answered, on that loop.
        self.defer: Callable[[Callable[[], None]], object] | None = None
        self.top: Any = None  # how the owner of the group is to rank the answer, if at all
        self.results: list[Tensor] = []
        self.error: FreshrankError | None = None
        self.batch_rows = 0  # of the batch that it ran in
        self.queue_s = self.compute_s = self.lookup_s = 0.0  # the lookup is the first part of `compute_s`
        self.features: Any = None  # a `Joined`, if inputs were filled. `layout_key` and `data` then include them
        # The group's own.
        self.pinned: Any = None  # the `Version` that will answer, held from `submit` until it has
        self.binding: Any = None
        self.item_rows: Any = None  # each row's item in its feature set, unless the item store is bypassed
        self.catalogue: Any = None  # a `CatalogueRanking`, while it ranks every key of a feature set
        self.fetched: Any = None  # what has been read from a remote store for it, between two attempts
        self.packed = data  # as it is bound
        self.arrays: Any = None
        self.owned: Any = None
        self.strings: Any = None
        self.submitted = 0.0
        self.start_by = math.inf
