"""The few things that the CUDA backend asks of a GPU. Everything above this layer runs, and is tested, without one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from session_group.tensors import Array, Shape


class Memory(Protocol):
    """Device memory, which is freed with this object."""

    @property
    def ptr(self) -> int: ...


class DeviceTensor(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    shape: Shape


class DenseSession(Protocol):
    """A dense graph that runs on one stream."""

    @property
    def why_not_capturable(self) -> str | None: ...

    def run(self, inputs: Mapping[str, DeviceTensor]) -> list[Array]:
        """Waits, and returns the outputs on the host."""

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        """A function that queues one run on the stream."""


class Stream(Protocol):
    """Work is queued and done in order. Host arrays must stay as they are until `wait` returns."""

    def upload(self, target: int, source: Array) -> None: ...

    def download(self, target: Array, source: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def gather(self, target: int, addresses: int, columns: int, rows: int, pieces: int, width: int, item: int) -> None:
        """Fills `target[rows, width]`, whose values have `item` bytes, from `addresses[rows, pieces]`.

        `columns[width, 2]` (int32) gives each column's piece and its place in that piece. Address 0 gives zeros.
        """

    def scatter(self, addresses: int, source: int, rows: int, row_bytes: int) -> None: ...

    def wait(self) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records what `work` queues, and returns a function that queues all of it again."""

    def open_session(self, model: bytes) -> DenseSession: ...


class Device(Protocol):
    def allocate(self, size: int) -> Memory:
        """Raises `CapacityError`, with the needed and the free bytes, if it does not fit."""

    def pinned(self, size: int) -> Array: ...

    def stream(self) -> Stream: ...
