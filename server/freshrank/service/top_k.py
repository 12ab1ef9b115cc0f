"""The `top_k` parameter: each output's best rows, and where they were."""

import math

import numpy as np
from msgspec import Struct

from session_group.errors import InvalidRequestError
from session_group.tensors import Array, Tensor, encode, quote

POSITIONS = "top_k_positions"
_SORTED_WHOLE = 256  # up to this many rows, one sort is quicker than choosing first


class TopK(Struct, array_like=True, frozen=True, gc=False):
    k: int
    output: str | None = None  # None for the first float output
    column: int | None = None  # None for the last
    chosen: tuple[str, ...] = ()  # the outputs that the caller asked for, if any

    def outputs_to_run(self) -> tuple[str, ...]:
        names = tuple(name for name in self.chosen if name != POSITIONS)
        return (*names, self.output) if names and self.output and self.output not in names else names


def ranked_output(top: TopK, results: list[Tensor]) -> Tensor:
    """Raises if these results cannot be ranked as asked. It reads only names and shapes."""
    for ranked in results:
        if ranked.name == top.output or (top.output is None and ranked.datatype[0] == "F"):
            break
    else:
        names = ", ".join(quote(tensor.name) for tensor in results[:16])
        if top.output is None:
            raise InvalidRequestError(f"parameter top_k: none of {names} is a float; name one in top_k_output")
        raise InvalidRequestError(f"parameter top_k_output: {quote(top.output)} is not one of the outputs {names}")
    if ranked.datatype in ("BYTES", "BOOL"):
        raise InvalidRequestError(f"parameter top_k_output: {quote(ranked.name)} is {ranked.datatype}, not numbers")
    for tensor in (ranked, *results):
        if tensor.name == POSITIONS:
            raise InvalidRequestError(
                f"parameter top_k: the model has its own {quote(POSITIONS)}; choose other outputs"
            )
        if not tensor.shape or tensor.shape[0] != ranked.shape[0]:
            raise InvalidRequestError(
                f"parameter top_k: output {quote(tensor.name)} has shape {list(tensor.shape)}, which is not one row "
                f"for each candidate of {quote(ranked.name)}; choose outputs that have"
            )
    if ranked.shape[0] and (top.column or 0) >= (columns := math.prod(ranked.shape[1:])):
        raise InvalidRequestError(
            f"parameter top_k_column: output {quote(ranked.name)} has {columns} columns, counted from 0, "
            f"so none is number {top.column or 0}"
        )
    return ranked


def best_rows(top: TopK, results: list[Tensor]) -> list[Tensor]:
    ranked = ranked_output(top, results)
    positions = np.empty(0, np.int64)
    if rows := ranked.shape[0]:
        positions = best_positions(ranked.array().reshape(rows, -1)[:, -1 if top.column is None else top.column], top.k)
    count = len(positions)
    kept = [
        Tensor(tensor.name, tensor.datatype, (count, *tensor.shape[1:]), encode(tensor.array().take(positions, 0)))
        for tensor in results
        if not top.chosen or tensor.name in top.chosen
    ]
    return [*kept, Tensor(POSITIONS, "INT64", (count,), positions.tobytes())]


def best_positions(scores: Array, k: int) -> Array:
    """Best first, ties by position, NaN last."""
    keys = -scores if scores.dtype.kind == "f" else ~scores  # reverses the order of integers without overflow
    if len(keys) <= max(_SORTED_WHOLE, 4 * k):
        return keys.argsort(kind="stable")[:k]
    contenders = np.flatnonzero(~(keys > np.partition(keys, k - 1)[k - 1]))
    best: Array = contenders[keys[contenders].argsort(kind="stable")[:k]]
    return best
