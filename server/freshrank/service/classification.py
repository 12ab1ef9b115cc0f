"""Triton's classification extension: an output's highest values as text, `value:index` or `value:index:label`."""

import math
from collections.abc import Mapping, Sequence

from freshrank.service.top_k import best_positions
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import Tensor, pack_strings, quote

MAX_CLASSES = 2**14  # in one answer, since each is formatted on the event loop


def classify(
    results: list[Tensor], counts: Mapping[str, int], by_row: bool, labels: Mapping[str, Sequence[str]]
) -> list[Tensor]:
    """`by_row` says that the first axis counts a batch. Otherwise all of an output's values are compared."""
    classified, total = [], 0
    for tensor in results:
        if tensor.name not in counts:
            classified.append(tensor)
            continue
        if tensor.datatype in ("BYTES", "BOOL"):
            raise InvalidRequestError(
                f"output {quote(tensor.name)}: classification needs numbers, not {tensor.datatype}"
            )
        batch = tensor.shape[:1] if by_row else ()
        rows, width = math.prod(batch), math.prod(tensor.shape[len(batch) :])
        count = min(counts[tensor.name], width)
        if (total := total + rows * max(count, 1)) > MAX_CLASSES:
            raise TooLargeError(f"classification would give {total} classes; the limit is {MAX_CLASSES}")
        names, form = labels.get(tensor.name, ()), "%f:%d" if tensor.datatype[0] == "F" else "%d:%d"
        texts = [
            form % (row[index], index) + (f":{names[index]}" if index < len(names) and names[index] else "")
            for row in tensor.array().reshape(rows, width)
            for index in best_positions(row, count).tolist()
        ]
        classified.append(Tensor(tensor.name, "BYTES", (*batch, count), pack_strings(map(str.encode, texts))))
    return classified
