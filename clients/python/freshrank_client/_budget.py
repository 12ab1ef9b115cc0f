"""Keeps retries from multiplying the load on replicas that are all overloaded, as gRPC's proposal A6 describes."""

import threading

# A failure costs ten successes. Retries stop at half the balance, which is 20 failures from a full one.
_FULL, _FAILURE_COST = 400, 10


class RetryBudget:
    """One for each client. Any thread may use it."""

    def __init__(self) -> None:
        self._balance, self._lock = _FULL, threading.Lock()

    def record_success(self) -> None:
        if self._balance < _FULL:
            with self._lock:
                self._balance = min(self._balance + 1, _FULL)

    def record_failure(self) -> bool:
        """Whether the call may be sent again."""
        with self._lock:
            self._balance = max(self._balance - _FAILURE_COST, 0)
            return self._balance > _FULL // 2
