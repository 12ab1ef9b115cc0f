"""What one model's requests have done, as plain numbers: Prometheus's own objects take a lock for each observation."""

import threading
import time
from bisect import bisect_left, bisect_right

from freshrank.telemetry.score_buckets import ScoreBuckets
from session_group.request import Request
from session_group.tensors import DTYPES

OUTCOMES = ("ok", "invalid", "not_found", "too_large", "unauthenticated", "unavailable", "deadline", "internal")
CAUSES = (
    *("invalid", "unknown_id", "not_found", "too_large", "unauthenticated"),
    *("overloaded", "not_ready", "behind", "remote_store", "deadline", "abandoned", "internal"),
)
STAGES = ("total", "queue", "compute")
BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
BOUNDS_ROWS = tuple(2.0**power for power in range(15))
# Fine between 0 and 1 for probabilities, and wide enough for logits and ratings.
BOUNDS_SCORE = (-10.0, -3.0, -1.0, 0.0, 0.001, 0.01, 0.03, *(n / 10 for n in range(1, 10)), 0.99, 1.0, 3.0, 10.0)
MAX_SCORED_OUTPUTS = 16

_PENDING_BYTES = 2**15


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, values: list[float]) -> None:
        """It sorts `values`. A batch's values are alike, so this takes a step for each bucket, not each value."""
        values.sort()
        self.sum += sum(values)
        bounds, start = self.bounds, 0
        while start < len(values):
            bucket = bisect_left(bounds, values[start])
            end = bisect_right(values, bounds[bucket]) if bucket < len(bounds) else len(values)
            self.counts[bucket] += end - start
            start = end


class Scores:
    """One float output's values. A request only leaves its bytes here; they are counted many requests at a time."""

    def __init__(self, datatype: str) -> None:
        self.datatype = datatype
        self.histogram = Histogram(BOUNDS_SCORE)
        self.non_finite = 0
        self.pending: list[bytes] = []
        self.pending_bytes = 0
        self._buckets = ScoreBuckets(BOUNDS_SCORE, DTYPES[datatype])
        self._lock = threading.Lock()

    def add(self, outputs: list[bytes]) -> None:
        size = sum(map(len, outputs)) + 8 * len(outputs)  # so that empty outputs add up too
        if size > _PENDING_BYTES and len(outputs) > 1:  # large ones are never copied together
            self.add(outputs[: len(outputs) // 2])
            self.add(outputs[len(outputs) // 2 :])
            return
        self.pending += outputs
        self.pending_bytes += size
        if self.pending_bytes > _PENDING_BYTES:
            self.count_pending()

    def count_pending(self) -> None:
        """Any thread may call it, while the recording thread appends."""
        with self._lock:
            taken = self.pending[:]
            del self.pending[: len(taken)]
            self.pending_bytes = 0
            counts, total, non_finite = self._buckets.count(b"".join(taken))
            for bucket, count in enumerate(counts):
                self.histogram.counts[bucket] += count
            self.histogram.sum += total
            self.non_finite += non_finite


class Traffic:
    """One thread records; any thread may read."""

    def __init__(self, scored: bool = True) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.causes = dict.fromkeys(CAUSES, 0)
        self.stages = tuple(Histogram(BOUNDS_S) for _ in STAGES)
        self.batch_rows = Histogram(BOUNDS_ROWS)
        self.scores: dict[str, Scores] = {}
        self.last_answer = 0.0
        self._scored = scored

    def answered(self, batch: list[Request], now: float) -> None:
        """The requests are from one batch, so what they have in common is counted once."""
        (total, queue, compute), first, count = self.stages, batch[0], len(batch)
        self.outcomes["ok"] += count
        self.last_answer = time.time()
        compute.counts[bisect_left(BOUNDS_S, first.compute_s)] += count
        compute.sum += first.compute_s * count
        self.batch_rows.counts[bisect_left(BOUNDS_ROWS, first.batch_rows)] += count
        self.batch_rows.sum += first.batch_rows * count
        total.add([now - request.context.call.received for request in batch])
        queue.add([request.queue_s for request in batch])
        if self._scored:
            self._keep_scores(batch)

    def failed(self, kind: str, cause: str) -> None:
        self.outcomes[kind if kind in OUTCOMES else "internal"] += 1
        self.causes[cause if cause in CAUSES else "internal"] += 1

    def _keep_scores(self, batch: list[Request]) -> None:
        outputs: dict[str, tuple[str, list[bytes]]] = {}
        for request in batch:
            for tensor in request.results:
                if found := outputs.get(tensor.name):
                    found[1].append(tensor.data)
                elif tensor.datatype[0] == "F":
                    outputs[tensor.name] = tensor.datatype, [tensor.data]
        for name, (datatype, data) in outputs.items():
            scores = self.scores.get(name)
            if (scores is None or scores.datatype != datatype) and not (scores := self._watch(name, datatype)):
                continue
            scores.add(data)

    def _watch(self, name: str, datatype: str) -> Scores | None:
        if name not in self.scores and len(self.scores) >= MAX_SCORED_OUTPUTS:
            return None
        self.scores = self.scores | {name: Scores(datatype)}  # replaced whole, since a scrape may be reading it
        return self.scores[name]
