"""The kernel that turns a batch of packed requests into one contiguous array for each input.

Shared inputs keep one row for each user. Rows are compared, never assumed equal: a user is a run of rows in which
every shared input repeats. An input with one row beside longer ones is broadcast.
"""

from session_group import native
from session_group.native import INT, MATRIX, READ_VECTOR, VECTOR, kernel
from session_group.tables import gil
from session_group.tables.gather import ADDRESS, LENGTH
from session_group.tensors import Array


def room_bytes(rows: int, row_bytes: int, inputs: int) -> int:
    """How many bytes `out` must have, given the bytes in one row of all inputs."""
    return rows * (row_bytes + 8) + 64 * (inputs + 1)


@kernel(INT, MATRIX, READ_VECTOR, READ_VECTOR, READ_VECTOR, VECTOR, MATRIX, release_gil=False)
def assemble(
    data_id: int, data: Array, recipes: Array, row_bytes: Array, shared: Array, out: Array, sources: Array
) -> int:
    """Returns the number of users. `sources` gets each input's place in `out`, and then that of `owner[rows]`.

    `data_id` is the `id` of a list of each request's bytes, and `data` is room for their places. `recipes` has their
    recipes, joined: the number of a request's bytes and rows, and then the offset and rows of each input.
    """
    native.locate(data_id, data)
    inputs = len(row_bytes)
    width = 2 + 2 * inputs
    sent = total = all_row_bytes = 0
    for request in range(0, len(recipes), width):
        sent, total = sent + recipes[request], total + recipes[request + 1]
    for j in range(inputs):
        all_row_bytes += 0 if shared[j] else row_bytes[j]
    thread = gil.release_if(max(sent, total * all_row_bytes) > gil.SHORT_COPY_BYTES)
    owner = out[:total]

    first = 0
    for request in range(0, len(recipes), width):
        base, rows = data[request // width, ADDRESS], recipes[request + 1]
        for row in range(rows):
            owner[first + row] = row == 0
        for j in range(inputs):
            at, size = base + recipes[request + 2 + 2 * j], row_bytes[j]
            if shared[j] and recipes[request + 3 + 2 * j] > 1 and native.compare(at, at + size, (rows - 1) * size):
                for row in range(1, rows):
                    if native.compare(at + (row - 1) * size, at + row * size, size):
                        owner[first + row] = 1
        first += rows
    users = 0
    for row in range(total):
        users += owner[row]
        owner[row] = users - 1

    target = native.address(out)
    sources[inputs, ADDRESS], sources[inputs, LENGTH] = target, total * 8
    target += native.aligned(total * 8)
    for j in range(inputs):
        sources[j, ADDRESS], sources[j, LENGTH] = target, (users if shared[j] else total) * row_bytes[j]
        target += native.aligned(sources[j, LENGTH])

    first = 0
    for request in range(0, len(recipes), width):
        base, rows = data[request // width, ADDRESS], recipes[request + 1]
        for j in range(inputs):
            at, size, target = base + recipes[request + 2 + 2 * j], row_bytes[j], sources[j, ADDRESS]
            step = size if recipes[request + 3 + 2 * j] == rows else 0
            if shared[j]:
                native.copy(target + owner[first] * size, at, size)
                if owner[first + rows - 1] != owner[first]:
                    for row in range(1, rows):
                        if owner[first + row] != owner[first + row - 1]:
                            native.copy(target + owner[first + row] * size, at + row * step, size)
            elif step:
                native.copy(target + first * size, at, rows * size)
            else:
                for row in range(rows):
                    native.copy(target + (first + row) * size, at, size)
        first += rows
    gil.restore(thread)
    return users
