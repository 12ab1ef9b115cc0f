"""Prepares a request with `top_k` for its model: the blend of heads, and the query for a whole catalogue."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from freshrank.service.blend import Blend
from freshrank.service.top_k import EXCLUDE, KEYS, SCORES, Condition, TopK, ranked_column
from session_group.delta import nearest
from session_group.errors import FreshrankError, InvalidRequestError, SettingsError
from session_group.group import SessionGroup
from session_group.options import GroupOptions
from session_group.plan import Plan
from session_group.request import Request, Sink
from session_group.tensors import Array, Tensor, datatype_of, quote

if TYPE_CHECKING:
    from session_group.features.sets import FeatureSets, FeatureVersion


def check_blend(plan: Plan, options: GroupOptions) -> None:
    """So that a misspelt head fails the load, and not every request."""
    try:
        _blend_for(TopK(1), plan, options)
    except InvalidRequestError as error:
        raise SettingsError(str(error)) from None


def prepare_ranking(request: Request, top: TopK, group: SessionGroup, features: "FeatureSets | None") -> None:
    if blend := _blend_for(top, group.plan, group.options):
        heads = (head.output for head in blend.heads)
        request.outputs = request.outputs and tuple(dict.fromkeys([*request.outputs, *heads]))
    if top.candidates:
        _prepare_catalogue(request, top, blend, group, features)
    elif blend:
        request.sink = _BlendingSink(request.sink, blend)


def _blend_for(top: TopK, plan: Plan, options: GroupOptions) -> Blend | None:
    """The request's weights go over the model's. A request that names what to rank by gets no blend."""
    if not (top.weights or options.top_k_weights) or top.output is not None or top.column is not None:
        return None
    origin = f"{'parameter' if top.weights else 'setting'} top_k_weights"
    outputs = [port.name for port in plan.outputs if port.datatype != "BYTES"]
    if any(port.name == SCORES for port in plan.outputs):
        raise InvalidRequestError(f"{origin}: the model has its own output {quote(SCORES)}; export it as another")
    weights = {**options.top_k_weights, **dict(top.weights)}
    return Blend.of(weights, outputs, origin, product=options.top_k_blend == "product")


@dataclass(frozen=True, slots=True)
class _BlendingSink:
    """Equal for requests whose own sinks and blends are, so that a batch is still handed back in one call."""

    sink: Sink
    blend: Blend

    def __call__(self, requests: list[Request]) -> None:
        heads = {head.output for head in self.blend.heads}
        for request in (request for request in requests if request.error is None):
            try:
                scores = self.blend.scores({one.name: one.array() for one in request.results if one.name in heads})
                request.results.append(Tensor(SCORES, "FP64", scores.shape, scores.tobytes()))
            except FreshrankError as error:
                request.error = error.without_frames()
        self.sink(requests)


def _prepare_catalogue(
    request: Request, top: TopK, blend: Blend | None, group: SessionGroup, features: "FeatureSets | None"
) -> None:
    if not features or top.candidates not in features.by_key:
        known = nearest(top.candidates, features.by_key) if features else "publish them with `freshrank features`"
        raise InvalidRequestError(
            f"parameter candidates: the model has no features of {quote(top.candidates)}; {known}"
        )
    from session_group.execution.catalogue.ranking import Query  # a server with no features does not load its kernels

    catalogue = features.by_key[top.candidates]
    if min(top.k, catalogue.count) > (most := group.options.max_request_rows):
        raise InvalidRequestError(f"parameter top_k: {top.k} rows are too many; max_request_rows is {most}")
    if any(port.name == KEYS for port in group.plan.outputs):
        raise InvalidRequestError(f"parameter candidates: the model has its own output {quote(KEYS)}")
    tests = [_test_for(condition, catalogue) for condition in top.conditions]
    allows = (lambda rows: np.logical_and.reduce([test(rows) for test in tests])) if tests else None
    score = blend.scores if blend else partial(_ranked, top)
    query = Query(top.candidates, top.k, score, allows, EXCLUDE, KEYS, SCORES if blend else None)
    group.rank_catalogue(request, query, features)


def _ranked(top: TopK, outputs: Mapping[str, Array]) -> Array:
    described = [Tensor(name, datatype_of(array), array.shape, b"") for name, array in outputs.items()]
    return ranked_column(top, described, lambda tensor: outputs[tensor.name])


def _test_for(condition: Condition, catalogue: "FeatureVersion") -> Callable[[Array], Array]:
    """For each of some rows, whether it meets the condition. A list does if any entry does that is not padding."""
    columns, name = catalogue.schema.by_name, condition.column
    if (column := columns.get(name)) is None:
        raise InvalidRequestError(
            f"parameter candidates_filter: the features of {quote(catalogue.schema.key)} have no column {quote(name)}; "
            f"{nearest(name, columns)}"
        )
    for value in (*(condition.among or ()), condition.least, condition.most):
        if value is not None and isinstance(value, str) != column.is_text:
            shown = quote(value) if isinstance(value, str) else value
            raise InvalidRequestError(
                f"parameter candidates_filter: column {quote(name)} is {column.datatype}, so compare it with "
                f"{'strings' if column.is_text else 'numbers'}, not with {shown}"
            )

    def stored(value: float | str) -> Array:
        """Floats are rounded as the column's were, so that 9.99 equals 9.99."""
        if isinstance(value, str):
            return np.array(value.encode(errors="replace"))
        with np.errstate(over="ignore"):
            return np.array(value, column.dtype if column.dtype.kind == "f" else None)

    among = None if condition.among is None else np.array(list(map(stored, condition.among)))
    least, most = (None if bound is None else stored(bound) for bound in (condition.least, condition.most))
    is_list = math.prod(column.shape) > 1  # a column published as [keys, 1] holds one value, which may be 0
    padding = stored(column.padding) if is_list and column.padding is not None else None

    def test(rows: Array) -> Array:
        values = catalogue.column(name, rows).reshape(len(rows), -1)
        met = np.ones(values.shape, bool) if padding is None else values != padding
        if among is not None:
            met &= np.isin(values, among) if len(among) else False
        if least is not None:
            met &= values >= least
        if most is not None:
            met &= values <= most
        return np.asarray(met.any(axis=1))

    return test
