"""Requests drawn from a model's signature and from what is known of the values that each input takes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from freshrank.files.requests import Arrays
from freshrank.loadgen.spec import Counts
from session_group.errors import SettingsError
from session_group.tensors import DTYPES, Array, Shape, quote

MAX_SAMPLE_BYTES = 2**30
_DEFAULT_SAMPLES = 4096
_DEFAULT_SAMPLE_BYTES = 2**27
_SCATTER = 2_147_483_647  # a prime, so multiplying by it permutes the ids of any smaller table


@dataclass(frozen=True)
class Recipe:
    """How to draw one input. With no `limits`, `rows` or `counting`, it is numbers from 0 to 1, or words."""

    name: str
    datatype: str
    shape: Shape  # only the first size may be free
    limits: Array | None = None  # ids are below these: one, or one for each column, where 0 marks a plain number
    keys: Array | None = None  # what each id stands for
    rows: Array | None = None  # rows to choose from
    counting: bool = False  # 0, 1, 2..., as the offsets of bags are

    @property
    def row_bytes(self) -> int:
        return math.prod(size for size in self.shape if size >= 0) * DTYPES[self.datatype].itemsize


def generate(
    recipes: Sequence[Recipe],
    shared: Collection[str],
    counts: Counts,
    samples: int | None,
    rng: np.random.Generator,
    zipf: float | None = None,
) -> list[Arrays]:
    """`shared` inputs get one row. By default there are as many requests as fit in a modest amount of memory."""
    mean = counts.mean or (counts.least + counts.most) / 2
    size = sum(recipe.row_bytes for recipe in recipes) * mean + 1
    samples = samples or int(np.clip(_DEFAULT_SAMPLE_BYTES / size, 8, _DEFAULT_SAMPLES))
    if samples * size > MAX_SAMPLE_BYTES:
        raise SettingsError(
            f"{samples} requests make {samples * size:.0f} bytes, over the limit of {MAX_SAMPLE_BYTES}; "
            "lower --samples or --candidates"
        )
    candidates = np.array([counts.draw(rng) for _ in range(samples)])
    requests: list[Arrays] = [{} for _ in range(samples)]
    for recipe in recipes:
        first = recipe.shape[0] if recipe.shape else 1
        sizes = candidates if first < 0 and recipe.name not in shared else np.full(samples, abs(first))
        values, ends = _draw(recipe, int(sizes.sum()), rng, zipf), sizes.cumsum().tolist()
        for request, start, end in zip(requests, [0, *ends], ends, strict=False):
            part = np.arange(end - start, dtype=values.dtype) if recipe.counting else values[start:end]
            request[recipe.name] = part if recipe.shape else part.reshape(())
    return requests


def draw_ids(rng: np.random.Generator, limits: Array, shape: Shape, zipf: float | None) -> Array:
    """Zipf's ranks come from its continuous form, and are scattered so that popular rows are not neighbours."""
    if zipf is None:
        return rng.integers(limits, size=shape)
    share, top, power = rng.random(shape), limits + 1.0, 1 - zipf
    ranks = top**share if abs(power) < 1e-9 else (1 + share * (top**power - 1)) ** (1 / power)
    ids: Array = np.clip(np.minimum(ranks, 2.0**62).astype(np.int64) - 1, 0, limits - 1)
    return ids * _SCATTER % limits if limits.max() < _SCATTER else ids


def _draw(recipe: Recipe, rows: int, rng: np.random.Generator, zipf: float | None) -> Array:
    shape, dtype = (rows, *recipe.shape[1:]), DTYPES[recipe.datatype]
    if recipe.rows is not None:
        return recipe.rows[rng.integers(len(recipe.rows), size=rows)]
    if recipe.limits is None and dtype.kind == "f":
        return rng.random(shape).astype(dtype)
    limits = np.array(2) if recipe.limits is None else recipe.limits
    if recipe.keys is None and dtype.kind in "iu" and int(limits.max()) - 1 > np.iinfo(dtype).max:
        raise SettingsError(f"input {quote(recipe.name)} is {recipe.datatype}, too small for ids below {limits.max()}")
    ids = draw_ids(rng, np.maximum(limits, 1), shape, zipf)
    if recipe.keys is not None:
        return np.asarray(recipe.keys[ids], dtype)
    if dtype.kind == "O":
        return ids.astype(str).astype(object)
    return (np.where(limits > 0, ids, rng.random(shape)) if dtype.kind == "f" else ids).astype(dtype)
