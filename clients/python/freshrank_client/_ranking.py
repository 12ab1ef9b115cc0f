"""One user and many candidates as a request, and its reply as a ranking."""

from collections.abc import Mapping

import numpy.typing as npt

from freshrank_client._codec import as_array
from freshrank_client._errors import InvalidRequestError, ServerError
from freshrank_client._results import Array, Prediction, Ranking

POSITIONS = "top_k_positions"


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


def read_ranking(reply: Prediction, by: str | None, column: int | None) -> Ranking:
    outputs = dict(reply)
    positions = outputs.pop(POSITIONS, None)
    floats = (array for array in outputs.values() if array.dtype.kind == "f")
    scores = next(floats, None) if by is None else outputs.get(by)
    if positions is None or scores is None:
        raise ServerError(f"the reply holds {list(reply)}, not scores and {POSITIONS!r}: this server does not rank")
    scores = scores.reshape(len(scores), -1)[:, -1 if column is None else column] if scores.size else scores.reshape(0)
    return Ranking(outputs, reply.version, positions.reshape(-1), scores, reply.served_by)
