"""Runs one batch on one version."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from session_group.backends.interface import Executor, Feeds, PartExecutor
from session_group.errors import DeadlineError, InvalidRequestError, NotOnDeviceError, TooLargeError
from session_group.execution.binding import Binding
from session_group.execution.ids import KeyMode
from session_group.execution.inputs import Feeder
from session_group.execution.program import Program
from session_group.plan import OWNER, USER_PREFIX
from session_group.request import Request
from session_group.tables.store import View
from session_group.tables.version import Version
from session_group.tensors import DTYPES, Array, quote

if TYPE_CHECKING:
    from session_group.tables.remote.batch_rows import BatchRows

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_MAX_PASSED_SHAPES = 4096


class Runner:
    """Owns buffers, so it belongs to one thread."""

    def __init__(self, program: Program, executor: Executor, *, limited: bool = True) -> None:
        """If `limited`, rows outside the range in which low precision was judged are answered in FP32."""
        self._program, self._plan, self.executor = program, program.plan, executor
        self._feeder = Feeder(program, executor.place)
        self._check_feeder: Feeder | None = None  # gives every looked-up row, which the executor may not be fed
        lowering = self._plan.lowering if limited else None
        self._limits = lowering.input_limits.arrays() if lowering else {}
        self._counts_clipped = bool(lowering and lowering.counts_clipped)
        exact = program.exact if self._limits or self._counts_clipped or executor.place else None
        self._exact = Runner(program, exact, limited=False) if exact else None
        self.unknown_ids: Counter[str] = Counter()  # in the last run, by input
        self.exact_rows = 0  # answered in FP32 on the CPU instead
        self._warned: set[str] = set()
        self.lookup_s = 0.0  # spent on assembling batches and reading their rows, since its owner last reset it
        self.items = None
        if program.item_store and self._plan.items and isinstance(executor, PartExecutor):
            from session_group.execution.item_runner import ItemRunner

            self.items = ItemRunner(self._plan, self._plan.items, program.item_store, self._feeder, executor)

    def run(
        self, batch: Sequence[Request], rows: int, version: Version, keys: KeyMode = "strict", *, wait: bool = True
    ) -> list[Array]:
        """Each output for all rows. Only a batch of one request may have no rows, or more than a batch's limit.

        Without `wait`, a batch that needs a remote store raises MissingRowsError, unless it runs in pieces. It can be
        run again with those rows, once fetched, as its first request's `fetched`.
        """
        self.unknown_ids.clear()
        if not rows:
            return [
                np.empty([max(n, 0) for n in port.shape or ()], DTYPES[port.datatype]) for port in self._plan.outputs
            ]
        if rows > self._program.max_batch_rows:
            return self._run_in_pieces(batch[0], self._program.max_batch_rows, version, keys)
        try:
            return self._run(batch, rows, version, keys, wait)
        except TooLargeError:
            if len(batch) > 1 or rows == 1:  # a model whose rows mix sees each request as one row
                raise
        self.unknown_ids.clear()
        return self._run_in_pieces(batch[0], rows // 2, version, keys)

    def answer(self, request: Request, version: Version, keys: KeyMode) -> dict[str, Array]:
        outputs = self.run([request], request.binding.rows, version, keys)
        return {port.name: output for port, output in zip(self._plan.outputs, outputs, strict=True)}

    def feeds(self, request: Request, version: Version, keys: KeyMode) -> Feeds:
        """A copy of what the dense graph would be fed, for warming an executor."""
        if request.binding.rows > self._program.max_batch_rows:
            request = self._program.piece(request, 0, self._program.max_batch_rows, keys)
        copies = -(-self._plan.min_rows // request.binding.rows)
        batch, rows = [request] * copies, request.binding.rows * copies
        if self.executor.place and self._may_leave_a_gap(request.binding) and not request.binding.has_empty_input:
            checked = self._reading(version, partial(self._feeder_for_checks().feed, batch, rows, keys=keys))
            self._check_concats(checked, request, version)
        feeds = self._reading(version, partial(self._feeder.feed, batch, rows, keys=keys))
        return feeds._replace(arrays={name: array.copy() for name, array in feeds.arrays.items()})

    def refused_rows(self, request: Request, version: Version, inputs: Collection[str]) -> Array:
        """For each row, whether it has an unknown id or key in one of `inputs`, which would fail the request."""
        return self._reading(version, partial(self._feeder.refused_rows, request, inputs=inputs), request.deadline)

    def _reading(
        self,
        version: Version,
        read: Callable[[View], _T],
        deadline: float | None = math.inf,
        rows: "BatchRows | None" = None,
    ) -> _T:
        """Calls `read` until it has all that it needs of a remote store. With no deadline it does not wait for that."""
        if version.remote is None:
            return read(version.view)
        from session_group.tables.remote.batch_rows import BatchRows  # other models do not load its kernels

        rows = rows or BatchRows(version.remote, self._program.max_batch_bytes)
        once = partial(read, replace(version.view, remote=rows))
        return rows.attempt(once) if deadline is None else rows.complete(once, deadline)

    def _run_in_pieces(self, request: Request, step: int, version: Version, keys: KeyMode) -> list[Array]:
        """Pieces of `step` rows, which is halved whenever one needs more memory than a batch may have."""
        results, start = [], 0
        while start < request.binding.rows:
            if start and (request.abandoned or time.monotonic() > request.deadline):
                raise DeadlineError(f"the deadline passed, or the caller left, after {start} rows")
            piece, counted = self._program.piece(request, start, start + step, keys), self.unknown_ids.copy()
            try:
                # Copied, since a result holds on to the memory that the next piece needs.
                results.append([output.copy() for output in self._run([piece], piece.binding.rows, version, keys)])
                start += step
            except TooLargeError:
                if piece.binding.rows == 1:
                    raise
                step, self.unknown_ids = piece.binding.rows // 2, counted
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _run(
        self, batch: Sequence[Request], rows: int, version: Version, keys: KeyMode, wait: bool = True
    ) -> list[Array]:
        if version.remote is None:
            return self._run_once(batch, rows, version, keys, version.view)
        fetched, batch[0].fetched = batch[0].fetched, None
        run = partial(self._run_once, batch, rows, version, keys)
        return self._reading(version, run, batch[0].deadline if wait else None, fetched)

    def _run_once(
        self, batch: Sequence[Request], rows: int, version: Version, keys: KeyMode, view: View
    ) -> list[Array]:
        copies = -(-self._plan.min_rows // rows)  # padding is a copy of the real rows
        feeder = self._feeder
        try:
            if self._plan.concat_check and self._may_leave_a_gap(batch[0].binding):
                feeder = self._feeder_for_checks()
                self._check_concats(feeder.feed([*batch] * copies, rows * copies, view, keys), batch[0], version)
                feeder.trim()
            feeder, began = self._feeder, time.monotonic()
            if self.items and any(request.item_rows is not None for request in batch):
                feeds, outputs = self.items.run([*batch] * copies, rows * copies, version, view, keys)
                self.lookup_s += self.items.looked_up_at - began
            else:
                feeds = feeder.feed([*batch] * copies, rows * copies, view, keys)
                self.lookup_s += time.monotonic() - began
                outputs = self.executor.run(version, feeds)
        except NotOnDeviceError as error:
            assert self._exact is not None
            outputs = self._exact._run_once(batch, rows, version, keys, view)
            self.exact_rows += rows
            self._warn_once("some batches run on the CPU, since the GPU does not take them: %s", error)
            return outputs
        finally:
            feeder.trim()
            for name, count in () if view.remote and view.remote.missing else feeder.unknown_ids.items():
                self.unknown_ids[name] += -(-count // copies)
        clipped = outputs.pop() if self._counts_clipped else None
        if self._plan.unbatched is None:
            for port, output in zip(self._plan.outputs, outputs, strict=True):
                if output.shape[:1] != (rows * copies,):
                    raise InvalidRequestError(
                        f"output {quote(port.name)} has shape {list(output.shape)} for {rows * copies} rows; "
                        "set batching to false for this model"
                    )
        if copies > 1:
            outputs = [output[:rows] for output in outputs]
        if self._exact and (beyond := self._beyond_limits(feeds, clipped, rows)) is not None:
            if self._plan.unbatched:
                return self._exact.run(batch, rows, version, keys)
            start = 0
            for request in batch:
                stop = start + request.binding.rows
                if (own := beyond[start:stop]).any():
                    exact = self._exact.run([request], stop - start, version, keys)
                    for output, values in zip(outputs, exact, strict=True):
                        output[start:stop][own] = values[own]
                start = stop
        return outputs

    def _feeder_for_checks(self) -> Feeder:
        self._check_feeder = self._check_feeder or Feeder(self._program, 0)
        return self._check_feeder

    def _may_leave_a_gap(self, binding: Binding) -> bool:
        if self._plan.emptied_by == "empty inputs":
            return binding.has_empty_input
        return binding.row_shapes not in self._program.passed_shapes

    def _check_concats(self, feeds: Feeds, first: Request, version: Version) -> None:
        """Raises if some Concat's result would have a gap. The CPU leaves old values there, and a GPU faults."""
        if check := self._program.concat_check:
            given = {**feeds.arrays, **version.weights}
            check.run({name: given[name] for name in check.inputs})
        binding, passed = first.binding, self._program.passed_shapes
        if self._plan.emptied_by == "shapes" and not binding.has_empty_input:
            if len(passed) >= _MAX_PASSED_SHAPES:
                passed.clear()
            passed.add(binding.row_shapes)

    def _beyond_limits(self, feeds: Feeds, clipped: Array | None, rows: int) -> Array | None:
        """Which of the rows low precision cannot answer, or None if it can answer all."""
        found: list[tuple[str, Array]] = []
        for name, limit in self._limits.items():
            if (over := ~(np.abs(feeds.arrays[name]) <= limit)).any():  # NaN too, which INT8 cannot hold
                over = np.asarray(over.reshape(1 if self._plan.unbatched else len(over), -1).any(axis=1))
                if name.startswith(USER_PREFIX):
                    over = over[feeds.arrays[OWNER]]
                found.append((f"input {quote(name.removeprefix(USER_PREFIX))}", over))
        if clipped is not None and clipped.any():
            found.append(("an INT8 layer's input", clipped != 0))
        if not found:
            return None
        self._warn_once(
            "%s has values beyond those that low precision was judged on, so those rows run in FP32 on the CPU; "
            "give the model a warm-up file of real requests",
            found[0][0],
        )
        beyond = np.zeros(rows, np.bool_)
        for _, over in found:
            beyond |= over[:rows]  # one entry stands for all rows
        self.exact_rows += int(beyond.sum())
        return beyond

    def _warn_once(self, message: str, cause: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message, cause)
