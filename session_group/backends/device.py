"""The few things that the CUDA backend asks of a GPU. Everything above this layer runs, and is tested, without one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from session_group.tables.pool import Allocation
from session_group.tensors import Array, Shape

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


Memory: TypeAlias = Allocation


class DeviceTensor(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    shape: Shape


class Gather(NamedTuple):
    """Fills `target[rows, width]` from the rows at `addresses[rows, pieces]` and from `given[rows, given_width]`.

    `columns[width, 3]` (int32) has each column's piece (-1 for `given`), its place there and the row format's code.
    Address 0 gives zeros.
    """

    target: int
    columns: int
    rows: int
    width: int
    item_bytes: int
    addresses: int
    pieces: int
    given: int
    given_width: int


class DenseSession(Protocol):
    """A dense graph that runs on one stream.

    Once a bound run has been captured, `run` must never be called: ONNX Runtime's kernels stage their arguments in
    pinned buffers, which the capture goes on reading and which the next run that waits would free.
    """

    @property
    def nodes(self) -> Mapping[str, int]:
        """How many each provider took."""

    @property
    def why_not_capturable(self) -> str | None: ...

    def run(self, inputs: Mapping[str, DeviceTensor]) -> list[Array]:
        """The stream must be idle. It waits, and returns the outputs on the host."""

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        """A function that queues one run on the stream."""


class Stream(Protocol):
    """Work is queued and done in order. Host arrays must stay as they are until `wait` returns."""

    def upload(self, target: int, source: Array) -> None: ...

    def download(self, target: Array, source: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def gather(self, job: Gather) -> None: ...

    def scatter(self, addresses: int, source: int, rows: int, row_bytes: int) -> None:
        """A row whose address is 0 is skipped."""

    def wait(self) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records what `work` queues, and returns a function that queues all of it again."""

    def open_session(
        self, model: bytes, tensorrt: Mapping[str, str] | None = None, *, tf32: bool = True
    ) -> DenseSession:
        """Given that provider's options, TensorRT comes first, and `model` is an engine's."""


class Device(Protocol):
    def allocate(self, size: int) -> Memory:
        """Raises `CapacityError`, with the needed and the free bytes, if it does not fit."""

    def free_bytes(self) -> int: ...

    def identity(self) -> str:
        """The GPU's model and the libraries' versions, on which a TensorRT engine depends."""

    def pinned(self, size: int) -> Array: ...

    def stream(self) -> Stream: ...
