"""Estimates how long a batch will take, from the group's own recent batches."""

_FEW_ROWS = 8  # for each request; up to here a batch's time says more about its requests than about its rows
_MEMORY_S = 0.5  # of running time
_FRESH_S = 2


class _Average:
    """Seconds for each unit of work, with recent batches counting most."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0
        self._measured_at = -_FRESH_S - 1.0

    def add(self, units: int, seconds: float, now: float) -> float:
        if now - self._measured_at < _FRESH_S:
            kept = _MEMORY_S / (_MEMORY_S + seconds)
        else:  # after a pause, a quick batch replaces the figure, so that an old stall does not linger in it
            kept = 0.25 if seconds * self._units > units * self._seconds else 0
        self._seconds, self._units, self._measured_at = self._seconds * kept + seconds, self._units * kept + units, now
        return self._seconds / self._units


class Cost:
    """A fixed time for each request, plus a time for each row. The batcher's lock guards it.

    Batches of short requests teach the first and batches of long ones the second, so neither kind of traffic distorts
    the estimate for the other.
    """

    def __init__(self) -> None:
        self.request_s = self.row_s = 0.0
        self._requests, self._rows = _Average(), _Average()

    def of(self, requests: int, rows: int) -> float:
        return requests * self.request_s + rows * self.row_s

    def record(self, requests: int, rows: int, seconds: float, now: float) -> None:
        if rows > _FEW_ROWS * requests:
            self.request_s = min(self.request_s, seconds / requests)
            self.row_s = self._rows.add(rows, max(seconds - requests * self.request_s, seconds / 2), now)
        else:
            self.row_s = min(self.row_s, seconds / max(rows, 1))
            self.request_s = self._requests.add(requests, max(seconds - rows * self.row_s, seconds / 2), now)

    def guess(self, few: tuple[int, float], many: tuple[int, float]) -> None:
        """First figures, from the rows and seconds of a short and a long request. Real batches replace them."""
        self.row_s = max(0.0, many[1] - few[1]) / (many[0] - few[0]) if many[0] > few[0] else 0.0
        self.request_s = max(0.0, few[1] - few[0] * self.row_s)
