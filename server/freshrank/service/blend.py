"""Blends a multi-task model's outputs, its heads, into the one score that `top_k` ranks by."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from session_group.delta import nearest
from session_group.errors import InvalidRequestError
from session_group.tensors import Array, quote

MAX_HEADS = 64
_WITH_COLUMN = re.compile(r"(.+)\[(\d{1,9})\]", re.DOTALL)


class Head(NamedTuple):
    output: str
    column: int  # -1 for the last
    weight: float


class Blend(NamedTuple):
    heads: tuple[Head, ...]
    product: bool  # of the heads, each to the power of its weight; else their weighted sum
    origin: str  # what to blame for a head that does not fit

    @classmethod
    def of(cls, weights: Mapping[str, float], outputs: Collection[str], origin: str, *, product: bool) -> "Blend":
        """A head is an output's name, for its last column, or `name[column]`. One of weight 0 is left out."""
        heads = []
        for name, weight in weights.items():
            match = None if name in outputs else _WITH_COLUMN.fullmatch(name)
            head = Head(match[1], int(match[2]), weight) if match else Head(name, -1, weight)
            if head.output not in outputs:
                known = nearest(head.output, outputs)
                raise InvalidRequestError(f"{origin}: the model has no output {quote(head.output)} of numbers; {known}")
            heads += [head] * bool(weight)
        if not heads:
            raise InvalidRequestError(f"{origin}: every weight is 0; give one output another weight")
        return cls(tuple(heads), product, origin)

    def scores(self, outputs: Mapping[str, Array]) -> Array:
        """In FP64, since a product of small probabilities soon leaves FP32's range."""
        rows = outputs[self.heads[0].output].shape[:1]
        total = np.full(rows, float(self.product))
        for name, column, weight in self.heads:
            output = outputs[name]
            if not rows or output.shape[:1] != rows:
                raise InvalidRequestError(
                    f"{self.origin}: output {quote(name)} has shape {list(output.shape)}, which is not one row for "
                    "each candidate"
                )
            if not len(output):
                continue
            if max(column, 0) >= (columns := math.prod(output.shape[1:])):
                raise InvalidRequestError(
                    f"{self.origin}: output {quote(name)} has {columns} columns, counted from 0, so none is number "
                    f"{max(column, 0)}"
                )
            values = output.reshape(len(output), columns)[:, column].astype(np.float64)
            with np.errstate(all="ignore"):  # a negative head to a fractional power is NaN, which ranks last
                total = total * values**weight if self.product else total + values * weight
        return total
