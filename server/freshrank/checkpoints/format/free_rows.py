"""The rows of a keyed table that may be given to new keys, those freed longest ago first."""

from collections import deque

import numpy as np

from session_group.tensors import Array


class FreeRows:
    def __init__(self, size: int) -> None:
        self._is_free: Array = np.zeros(size, np.bool_)
        self._queue: deque[Array] = deque()

    def oldest(self, count: int) -> Array:
        """At most that many."""
        parts: list[Array] = [np.empty(0, np.int64)]
        for rows in self._queue:
            parts.append(rows[:count])
            if not (count := count - len(parts[-1])):
                break
        return np.concatenate(parts)

    def all(self) -> Array:
        return self.oldest(len(self._is_free))

    def add(self, rows: Array) -> None:
        """They are distinct, and none is free yet."""
        if len(rows):
            self._is_free[rows] = True
            self._queue.append(rows)

    def discard(self, rows: Array) -> None:
        """Quick if they are the oldest, as they are unless the trainer chose them."""
        count = int(self._is_free[rows].sum())
        self._is_free[rows] = False
        while count:
            first = self._queue.popleft()
            kept = self._is_free[first[:count]]
            if kept.any():
                rest = np.concatenate([first, *self._queue])
                self._queue = deque([rest[self._is_free[rest]]])
                return
            if len(first) > count:
                self._queue.appendleft(first[count:])
            count -= len(kept)

    def grow(self, extra: int) -> None:
        self._is_free = np.pad(self._is_free, (0, extra))
