"""A session: one thread that takes a batch, runs it on one version and answers."""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from session_group.errors import DeadlineError, DeviceError, FreshrankError, MissingRowsError, UnavailableError
from session_group.execution.runner import Runner
from session_group.machine import pin_thread
from session_group.plan import Plan
from session_group.request import Request, Sink
from session_group.scheduling.batcher import Batcher
from session_group.scheduling.placement import Placement
from session_group.scheduling.queue import MAX_WAIT_S, Batch
from session_group.tables.version import Version
from session_group.tensors import Array, Tensor, encode

if TYPE_CHECKING:
    from session_group.tables.remote.batch_rows import BatchRows

_log = logging.getLogger(__name__)
_new_tuple = tuple.__new__  # a named tuple's own constructor is written in Python
_NARROW_ROW_BYTES = 32  # up to here, copying an output once more costs less than slicing its array for each request


class Session:
    def __init__(self, number: int, placement: Placement, plan: Plan, batcher: Batcher) -> None:
        self.number, self.placement = number, placement
        self._batcher = batcher
        self._outputs = {port.name: (position, port.datatype) for position, port in enumerate(plan.outputs)}
        self._thread: threading.Thread | None = None
        self._failed_runner: Runner | None = None
        self.running = False
        self.device = ""
        self.batches = self.requests = self.rows = self.exact_rows = self.skipped_items = 0
        self.failure: str | None = None
        self.busy_s = 0.0
        self.unknown_ids = Counter({port.name: 0 for port in plan.inputs})

    def start(self, warmed_runner: Callable[[int], Runner]) -> "Future[None]":
        """The future ends when the session is warm, or has failed."""
        warm: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(warmed_runner, warm), name=f"session-{self.number}", daemon=True
        )
        self._thread.start()
        return warm

    def join(self, timeout_s: float) -> None:
        if self._thread:
            self._thread.join(timeout_s)

    def _main(self, warmed_runner: Callable[[int], Runner], warm: "Future[None]") -> None:
        try:
            pin_thread(self.placement.cpus)
            runner = warmed_runner(self.number)
        except BaseException as error:
            warm.set_exception(error)
            return
        self.device = runner.executor.describe()
        warm.set_result(None)
        try:
            while self.serve(runner, self._batcher.take(self.number)):
                if self.failure:
                    self._failed_runner = runner  # to free it on a failed GPU would make ONNX Runtime abort
                    if self._batcher.retire(self.number):
                        return
        except BaseException as error:
            self.failure = f"its thread has ended: {error!r}"
            raise

    def serve(self, runner: Runner, batch: Batch | None) -> bool:
        if batch is None:
            return False
        started, runner.lookup_s = monotonic(), 0.0
        for request in batch.dropped:
            request.queue_s = started - request.submitted
            ranking, request.catalogue = request.catalogue, None
            if ranking and ranking.scored and request.deadline < math.inf:
                request.error = DeadlineError(
                    f"the deadline passed, or the caller left, after {ranking.scored} items of the catalogue"
                )
            elif started >= request.start_by and not request.abandoned:
                request.error = UnavailableError(f"Request timeout expired after {request.queue_s:.3f} s in the queue")
            elif request.abandoned or request.deadline < math.inf:
                request.error = DeadlineError(
                    f"the deadline passed, or the caller left, after {request.queue_s:.3f} s in the queue"
                )
            else:
                request.error = UnavailableError(f"the request waited {MAX_WAIT_S} s behind others of higher priority")
            _unpin([request])
        _hand_back(batch.dropped)
        if batch.requests and batch.requests[0].catalogue:
            self._take_turn(runner, batch.requests[0], started)
        elif batch.requests:
            self.running = True
            done = self._run(runner, batch.requests, batch.rows, batch.requests[0].pinned)
            self.running = False
            compute_s = monotonic() - started
            self.busy_s += compute_s
            if done:
                _unpin(done)
                rows = batch.rows if done is batch.requests else _rows_of(done)
                self.batches, self.requests = self.batches + 1, self.requests + len(done)
                self.rows, self.exact_rows = self.rows + rows, runner.exact_rows
                for request in done:
                    request.queue_s, request.batch_rows = started - request.submitted, rows
                    request.compute_s, request.lookup_s = compute_s, runner.lookup_s
                _hand_back(done)
        return True

    def _take_turn(self, runner: Runner, request: Request, started: float) -> None:
        """Ranks some of a catalogue. A request that is not finished goes to the back of the queue."""
        ranking, finished, self.running = request.catalogue, True, True
        try:
            finished = ranking.take_turn(runner, request)
        except Exception as error:
            self._fail([request], error)
        self.running, compute_s = False, monotonic() - started
        self.batches, self.busy_s, self.exact_rows = self.batches + 1, self.busy_s + compute_s, runner.exact_rows
        request.queue_s += started - request.submitted
        request.compute_s += compute_s
        request.lookup_s += runner.lookup_s
        if not finished:
            self._batcher.put_back(request, self.number)
            return
        request.version, request.batch_rows, request.catalogue = request.pinned.number, request.binding.rows, None
        self.requests, self.rows = self.requests + 1, self.rows + ranking.scored
        self.skipped_items += ranking.skipped
        self.unknown_ids.update(ranking.unknown_ids)
        _unpin([request])
        _hand_back([request])

    def _run(self, runner: Runner, batch: list[Request], rows: int, version: Version) -> list[Request]:
        """Returns the requests that have their outcome. The others come back once their remote rows are here.

        A batch that fails is run again in halves, so only the requests at fault fail.
        """
        try:
            try:
                self._answer(batch, runner.run(batch, rows, version, wait=False), version.number)
            except MissingRowsError as missing:
                if len(batch) > 1 and missing.rows.source.is_slow:
                    raise  # so that those which need nothing do not wait with the rest
                self._fetch(Batch(batch, rows, []), missing.rows)
                return []
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, DeviceError):
                halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
                return [request for half in halves for request in self._run(runner, half, _rows_of(half), version)]
            self._fail(batch, error)
        if runner.unknown_ids:
            self.unknown_ids.update(runner.unknown_ids)
        return batch

    def _fetch(self, batch: Batch, rows: "BatchRows") -> None:
        """The session goes on to other batches meanwhile."""

        def resume(failure: Exception | None) -> None:
            rows.failure, batch.requests[0].fetched = failure, rows
            self._batcher.resume(batch, self.number)

        self._batcher.set_aside(batch, self.number)
        rows.source.in_background(partial(rows.fetch, min(request.deadline for request in batch.requests)), resume)

    def _fail(self, batch: list[Request], error: Exception) -> None:
        for request in batch:
            if isinstance(error, DeviceError):
                self.failure = f"it has lost its device: {error}"
                request.error = UnavailableError(f"the session's device has failed: {error}")
            else:
                request.error = request_failure(error)

    def _answer(self, batch: list[Request], outputs: list[Array], number: int) -> None:
        """The outputs of a lone request need not have an axis of rows."""
        whole, columns, start = len(batch) == 1, {}, 0
        for name, (position, datatype) in self._outputs.items():
            output = outputs[position]
            row_bytes = 0 if whole or datatype == "BYTES" else output.nbytes // len(output)
            narrow = output.tobytes() if 0 < row_bytes <= _NARROW_ROW_BYTES else b""
            columns[name] = datatype, output, narrow, row_bytes, output.shape[1:]
        for request in batch:
            stop = start + (rows := request.binding.rows)
            request.version = number
            request.results = results = []
            for name in request.outputs or columns:
                datatype, output, narrow, row_bytes, row_shape = columns[name]
                if narrow:
                    shape, data = (rows,) + row_shape, narrow[start * row_bytes : stop * row_bytes]  # noqa: RUF005
                else:
                    own = output if whole else output[start:stop]
                    shape, data = own.shape, encode(own)
                results.append(_new_tuple(Tensor, (name, datatype, shape, data)))
            start = stop


def request_failure(error: Exception) -> FreshrankError:
    """What a request's `error` becomes. An error that nobody meant to raise is logged."""
    if isinstance(error, FreshrankError):
        return error.without_frames()
    _log.error("a request failed unexpectedly", exc_info=error)
    return FreshrankError(f"the request failed unexpectedly: {error!r}")


def _rows_of(requests: list[Request]) -> int:
    return sum(request.binding.rows for request in requests)


def _unpin(requests: list[Request]) -> None:
    """The references go before the pins do, so that the thread that applies updates is the one to free a version."""
    pins = requests[0].pinned.pins
    for request in requests:
        request.pinned = None
    pins.difference_update(requests)


def _hand_back(requests: list[Request]) -> None:
    sinks: defaultdict[Sink, list[Request]] = defaultdict(list)
    for request in requests:
        sinks[request.sink].append(request)
    for sink, own in sinks.items():
        try:
            sink(own)
        except Exception:
            _log.exception("a batch's answers could not be handed back")
