"""The `top_k` parameter: each output's best rows, and where they were."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from session_group.errors import InvalidRequestError
from session_group.tensors import Array, Tensor, encode, quote

POSITIONS, KEYS, SCORES = _ADDED = "top_k_positions", "top_k_keys", "top_k_scores"  # outputs that the server adds
EXCLUDE = "candidates_exclude"  # an input with the keys that a ranking of the whole catalogue leaves out
_SORTED_WHOLE = 256  # up to this many rows, one sort is quicker than choosing first


class Condition(Struct, array_like=True, frozen=True, gc=False):
    """On a stored column: its value is one of some, or lies in a range."""

    column: str
    among: tuple[int | float | bool | str, ...] | None
    least: int | float | bool | str | None = None
    most: int | float | bool | str | None = None


class TopK(Struct, array_like=True, frozen=True, gc=False):
    k: int
    output: str | None = None  # None for the first float output
    column: int | None = None  # None for the last
    chosen: tuple[str, ...] = ()  # the outputs that the caller asked for, if any
    weights: tuple[tuple[str, float], ...] = ()  # of heads, over the model's own
    candidates: str = ""  # the key of a feature set, to rank all of it. The answer then holds only the best rows
    conditions: tuple[Condition, ...] = ()

    def outputs_to_run(self) -> tuple[str, ...]:
        names = tuple(name for name in self.chosen if name not in _ADDED)
        return (*names, self.output) if names and self.output and self.output not in names else names


def ranked_output(top: TopK, results: list[Tensor]) -> Tensor:
    """Raises if these results cannot be ranked as asked. It reads only names and shapes."""
    blended = top.output is None and top.column is None and results[-1].name == SCORES
    for ranked in results[-1:] if blended else results:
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


def ranked_column(top: TopK, results: list[Tensor], values: Callable[[Tensor], Array] = Tensor.array) -> Array:
    ranked = ranked_output(top, results)
    rows = ranked.shape[0]
    return values(ranked).reshape(rows, -1)[:, -1 if top.column is None else top.column] if rows else np.empty(0)


def best_rows(top: TopK, results: list[Tensor]) -> list[Tensor]:
    if top.candidates:
        return [tensor for tensor in results if not top.chosen or tensor.name in (*top.chosen, KEYS, SCORES)]
    positions = best_positions(ranked_column(top, results), top.k)
    count = len(positions)
    kept = [
        Tensor(tensor.name, tensor.datatype, (count, *tensor.shape[1:]), encode(tensor.array().take(positions, 0)))
        for tensor in results
        if not top.chosen or tensor.name in top.chosen or tensor.name == SCORES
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
