"""Runs one batch on one version."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from session_group.backends.interface import Executor, Feeds
from session_group.backends.runtime import CpuGraph
from session_group.errors import InvalidRequestError
from session_group.feeder import Feeder, KeyMode
from session_group.ids import IdRules
from session_group.plan import Plan
from session_group.request import Request
from session_group.signature import Signature
from session_group.tables.store import View
from session_group.tensors import DTYPES, Array, pack, quote


@dataclass(frozen=True)
class Program:
    """What all of a group's runners have in common."""

    plan: Plan
    rules: IdRules
    signature: Signature
    row_signature: Signature  # for samples that have row numbers in place of keys
    index: CpuGraph | None
    max_batch_rows: int

    def request(self, arrays: Mapping[str, Array], keys: KeyMode = "strict") -> Request:
        """A bound request that nobody waits for."""
        layout, data = pack(arrays)
        request = Request(layout.key, data, lambda _: None)
        (self.row_signature if keys == "rows" else self.signature).bind(request)
        return request


class Runner:
    """Owns buffers, so it belongs to one thread."""

    def __init__(self, program: Program, executor: Executor) -> None:
        self._program, self._plan, self.executor = program, program.plan, executor
        self._feeder = Feeder(program.plan, program.rules, program.index, executor.place)
        self.unknown_ids: Counter[str] = Counter()  # in the last run, by input

    def run(self, batch: Sequence[Request], rows: int, view: View, dense: Any, keys: KeyMode = "strict") -> list[Array]:
        """Each output for all rows. Only a batch of one request may have no rows, or more than a batch's limit."""
        self.unknown_ids.clear()
        if not rows:
            return [
                np.empty([max(n, 0) for n in port.shape or ()], DTYPES[port.datatype]) for port in self._plan.outputs
            ]
        if rows <= self._program.max_batch_rows:
            return self._run(batch, rows, view, dense, keys)
        pieces = [self._run([piece], piece.binding.rows, view, dense, keys) for piece in self._pieces(batch[0], keys)]
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def answer(self, request: Request, view: View, dense: Any, keys: KeyMode) -> dict[str, Array]:
        outputs = self.run([request], request.binding.rows, view, dense, keys)
        return {port.name: output for port, output in zip(self._plan.outputs, outputs, strict=True)}

    def feeds(self, request: Request, view: View, keys: KeyMode) -> Feeds:
        """A copy of what the dense graph would be fed, for warming an executor."""
        if request.binding.rows > self._program.max_batch_rows:
            request = next(self._pieces(request, keys))
        copies = -(-self._plan.min_rows // request.binding.rows)
        feeds = self._feeder.feed([request] * copies, request.binding.rows * copies, view, keys)
        return feeds._replace(arrays={name: array.copy() for name, array in feeds.arrays.items()})

    def _run(self, batch: Sequence[Request], rows: int, view: View, dense: Any, keys: KeyMode) -> list[Array]:
        copies = -(-self._plan.min_rows // rows)  # padding is a copy of the real rows
        try:
            outputs = self.executor.run(dense, self._feeder.feed([*batch] * copies, rows * copies, view, keys))
        finally:
            self._feeder.trim()
            for name, count in self._feeder.unknown_ids.items():
                self.unknown_ids[name] += -(-count // copies)
        if self._plan.unbatched is None:
            for port, output in zip(self._plan.outputs, outputs, strict=True):
                if output.shape[:1] != (rows * copies,):
                    raise InvalidRequestError(
                        f"output {quote(port.name)} has shape {list(output.shape)} for {rows * copies} rows; "
                        "set batching to false for this model"
                    )
        return outputs if copies == 1 else [output[:rows] for output in outputs]

    def _pieces(self, request: Request, keys: KeyMode) -> Iterator[Request]:
        signature = self._program.row_signature if keys == "rows" else self._program.signature
        arrays, step = signature.arrays(request.binding.layout, request.data), self._program.max_batch_rows
        for start in range(0, request.binding.rows, step):
            piece = {name: array if len(array) == 1 else array[start : start + step] for name, array in arrays.items()}
            yield self._program.request(piece, keys)
