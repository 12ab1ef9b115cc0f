"""How long a group takes over a batch, learnt from its own recent batches."""

REQUEST_ROWS = 4  # a request's own overhead, in rows' worth of work
_MEMORY_S = 0.5  # of running time
_FRESH_S = 2


class Pace:
    """Guarded by the batcher's lock. Work is counted in rows, with `REQUEST_ROWS` more for each request."""

    def __init__(self) -> None:
        self.seconds_per_row = 0.0
        self._seconds = self._work = 0.0
        self._measured_at = -_FRESH_S - 1.0

    def record(self, work: int, seconds: float, now: float) -> None:
        if self.is_fresh(now):
            kept = _MEMORY_S / (_MEMORY_S + seconds)
        else:  # a stall that lingered in the figure would start another spell of refusals
            kept = 0.25 if seconds > work * self.seconds_per_row else 0
        self._seconds, self._work = self._seconds * kept + seconds, self._work * kept + work
        self.seconds_per_row, self._measured_at = self._seconds / self._work, now

    def guess(self, work: int, seconds: float) -> None:
        """A first figure, which is never fresh, and which the first real batch replaces."""
        if not self._work:
            self.seconds_per_row = seconds / work

    def is_fresh(self, now: float) -> bool:
        return now - self._measured_at < _FRESH_S
