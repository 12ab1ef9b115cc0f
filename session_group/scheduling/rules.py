"""Priority levels with their own limits on waiting, as a Triton model's `dynamic_batching` gives them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from session_group.request import Request
from session_group.scheduling.queue import LOWEST_PRIORITY


class QueuePolicy(NamedTuple):
    max_wait_s: float = math.inf  # for a session. The time that a request runs does not count
    request_may_shorten: bool = False
    max_size: int = 0  # 0 for no limit of its own


class QueueRules(NamedTuple):
    policy: QueuePolicy
    levels: int  # 0 leaves priorities their usual meaning
    usual_level: int
    by_level: Mapping[int, QueuePolicy]

    def place(self, request: Request) -> QueuePolicy:
        """Gives a request its level. The lowest priority is kept, since shadows and benchmarks rely on it."""
        if self.levels and not (0 < request.priority <= self.levels or request.priority == LOWEST_PRIORITY):
            request.priority = self.usual_level
        return self.by_level.get(request.priority, self.policy)
