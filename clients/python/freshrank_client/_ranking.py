"""One user and many candidates as a request, and its reply as a ranking."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy.typing as npt

from freshrank_client._codec import as_array
from freshrank_client._errors import InvalidRequestError, ServerError
from freshrank_client._results import Array, Prediction, Ranking, Recommendation

POSITIONS, KEYS, SCORES, EXCLUDE = "top_k_positions", "top_k_keys", "top_k_scores", "candidates_exclude"


def ranking_inputs(
    user: Mapping[str, npt.ArrayLike], candidates: Mapping[str, npt.ArrayLike]
) -> tuple[dict[str, Array], int]:
    """The inputs, in which each of the user's is one row, and the most rows that a candidate input has."""
    if not candidates:
        raise InvalidRequestError("candidates names no input; give at least one, such as {'item_id': [11, 12]}")
    inputs, count = {}, 0
    for name, value in user.items():
        if name in candidates:
            raise InvalidRequestError(f"input {name!r} is in both user and candidates; give it once")
        array = as_array(name, value)
        inputs[name] = array if array.shape[:1] == (1,) else array[None]
    for name, value in candidates.items():
        array = inputs[name] = as_array(name, value)
        if not array.ndim:
            raise InvalidRequestError(f"input {name!r} is one value; give one for each candidate, or move it to user")
        count = max(count, len(array))
    return inputs, count


def catalogue_inputs(user: Mapping[str, npt.ArrayLike], exclude: Iterable[int | str | bytes]) -> dict[str, Array]:
    keys = [exclude] if isinstance(exclude, str | bytes) else exclude if hasattr(exclude, "dtype") else list(exclude)
    excluded = as_array(EXCLUDE, keys).reshape(-1)  # type: ignore[arg-type]
    inputs, _ = ranking_inputs(user, {EXCLUDE: excluded})
    return inputs if excluded.size else {name: array for name, array in inputs.items() if name != EXCLUDE}


def as_json(name: str, value: Mapping[str, Any]) -> str:
    """NumPy's numbers and arrays, and sets, become plain ones."""
    try:
        return json.dumps(dict(value), default=lambda one: one.tolist() if hasattr(one, "tolist") else _listed(one))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} must map names to numbers, strings or lists of them: {error}") from None


def _listed(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else list(value)


def read_ranking(reply: Prediction, by: str | None, column: int | None) -> Ranking:
    outputs, positions, scores = _read(reply, POSITIONS, by, column)
    ranking = Ranking(outputs, reply.version, positions, scores, reply.served_by)
    ranking.feature_versions, ranking.request_id = reply.feature_versions, reply.request_id
    return ranking


def read_recommendation(reply: Prediction, by: str | None, column: int | None) -> Recommendation:
    outputs, keys, scores = _read(reply, KEYS, by, column)
    recommendation = Recommendation(outputs, reply.version, keys, scores, reply.served_by)
    recommendation.feature_versions, recommendation.request_id = reply.feature_versions, reply.request_id
    return recommendation


def _read(reply: Prediction, added: str, by: str | None, column: int | None) -> tuple[dict[str, Array], Array, Array]:
    """The model's outputs, the one that says which candidates they belong to, and the scores."""
    outputs = dict(reply)
    which, scores = outputs.pop(added, None), outputs.get(SCORES if by is None else by)
    if by is None and scores is None:
        scores = next((array for array in outputs.values() if array.dtype.kind == "f"), None)
    if which is None or scores is None:
        raise ServerError(f"the reply holds {list(reply)}, not scores and {added!r}: this server does not rank")
    scores = scores.reshape(len(scores), -1)[:, -1 if column is None else column] if scores.size else scores.reshape(0)
    return outputs, which.reshape(-1), scores
