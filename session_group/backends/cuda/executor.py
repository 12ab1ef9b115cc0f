"""One session on a GPU.

For each bucket of batch sizes it captures one CUDA graph: copy in, gather, dense graph, copy out. Row addresses
are data and the dense weights are bound buffers, so neither a delta nor a growing table needs a new capture.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from session_group.accuracy.compare import disagreement
from session_group.backends.device import TENSORRT, DenseSession, Device, DeviceTensor, Gather, Memory
from session_group.backends.interface import HOST_PART, Feeds
from session_group.backends.tensorrt.provider import Engines, tensorrt_buckets
from session_group.errors import CapacityError, DeviceError, InvalidRequestError
from session_group.plan import OWNER, USER_PREFIX, Block, Plan, Side
from session_group.tables.formats import PLAIN
from session_group.tables.store import Table
from session_group.tables.version import Version
from session_group.tensors import DTYPES, Array, Shape

_log = logging.getLogger(__name__)
_SMALLEST_BUCKET = 8
_CAPTURE_TRIES = 3  # a session that is freed meanwhile waits for the whole device, which spoils a capture
_FEW_USERS = 16  # the usual batch has at most one user for this many rows, and has a bucket of its own
_MAX_FORMS = 4  # sets of free lengths that are captured
_WARM_RUNS = 3  # ONNX Runtime allocates during its first runs of a shape, which a capture cannot record
_TOLERANCE = 1e-3
_Key: TypeAlias = tuple[int, int, tuple[Shape, ...]]  # the rows and users of a bucket, and the other axes of the feeds


@dataclass(frozen=True)
class DeviceWeights:
    """One version's dense weights, packed. They never change."""

    copies: Sequence[Memory]  # one for each GPU
    size: int
    places: Mapping[str, tuple[int, np.dtype[Any], Shape]]
    identity: object = field(default_factory=object)  # lets a session remember them without keeping their memory


class _Buffers(NamedTuple):
    """Pinned memory, and device memory that is at least as large."""

    host: Array
    device: Memory
    device_bytes: int


class _Staging(NamedTuple):
    buffers: _Buffers
    feeds: dict[str, Array]  # where to put each feed, in the pinned memory
    inputs: dict[str, DeviceTensor]  # the dense graph's
    queue: Callable[[], None]  # copy in and gather


class _Step(NamedTuple):
    feeds: dict[str, Array]
    launch: Callable[[], None]
    outputs: list[Array]
    owns: tuple[object, ...]


def lay_out(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name], end = end, end + -(-size // 256) * 256
    return offsets, end


class CudaExecutor:
    def __init__(
        self,
        plan: Plan,
        tables: Mapping[str, Table],
        device: Device,
        gpu: int,
        place: int,
        max_batch_rows: int,
        engines: Engines | None,
    ) -> None:
        self._plan, self._device, self._gpu, self.place = plan, device, gpu, place
        self._stream = device.stream()
        self._session = self._stream.open_session(plan.dense.model)
        self._captured_session: DenseSession | None = None  # see DenseSession for why it is another
        self._engines = engines
        self._tensorrt: DenseSession | None = None  # for uncaptured runs
        self._open_tensorrt: Callable[[], DenseSession] | None = None  # while warming
        self._sides: dict[str, Side] = {n: "users" if n.startswith(USER_PREFIX) else "rows" for n in plan.dense_inputs}
        self._sides.update((block.name + part, block.side) for block in plan.blocks for part in ("", HOST_PART))
        self._columns = {block.name: self._upload_columns(block, tables) for block in plan.blocks}
        doublings = (_SMALLEST_BUCKET << n for n in range(32))
        largest = max(max_batch_rows, plan.min_rows)
        self._buckets = (
            tensorrt_buckets(largest) if engines else [*(size for size in doublings if size < largest), largest]
        )
        self._steps: dict[_Key, _Step] = {}
        self._uncaptured = plan.unbatched
        if None in self._sides.values():
            self._uncaptured = self._uncaptured or "a lookup's first axis is not the batch"
        self._scratch: _Buffers | None = None
        self._weight_memory: Memory | None = None
        self._weights: dict[str, DeviceTensor] = {}
        self._loaded: object = None

    def describe(self) -> str:
        nodes = self._tensorrt.nodes if self._tensorrt else {}
        share = f", TensorRT has {nodes[TENSORRT]} of {sum(nodes.values())} nodes" if nodes else ""
        reason = self._uncaptured or (None if self._steps else "no sample")
        return f"cuda:{self._gpu}{share}" + (f", {'partly ' * bool(self._steps)}uncaptured: {reason}" if reason else "")

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        self._load(version.dense)
        step = self._steps.get(self._key(feeds)) if self._steps else None
        return self._replay(step, feeds) if step else self._run_uncaptured(feeds)

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        if self._engines is None:
            return self._warm(version, samples)
        with self._engines.opener(self._stream, self._device.identity()) as self._open_tensorrt:
            self._tensorrt = self._open_tensorrt()
            return self._warm(version, samples)

    def _warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        self._load(version.dense)
        forms: dict[tuple[Shape, ...], list[Feeds]] = {}
        for feeds in samples:
            self._run_uncaptured(feeds)
            forms.setdefault(self._key(feeds)[2], []).append(feeds)
        for alike in [] if self._uncaptured else list(forms.values())[:_MAX_FORMS]:
            if reason := self._session_for(self._staged(alike[0]).inputs).why_not_capturable:
                self._uncaptured = reason
                continue
            try:
                self._steps |= self._capture_buckets(alike[0], alike[-1])
            except (CapacityError, DeviceError, InvalidRequestError) as error:
                self._uncaptured = str(error)
                _log.warning("GPU %d runs this model uncaptured: %s", self._gpu, error)
                with suppress(InvalidRequestError):  # ONNX Runtime reports a capture's error once more, in its next run
                    self._run_uncaptured(alike[0])

    def _key(self, feeds: Feeds) -> _Key:
        rows = self._buckets[min(bisect_left(self._buckets, feeds.rows), len(self._buckets) - 1)]
        few = max(1, rows // _FEW_USERS)
        users = few if feeds.users <= few and self._plan.shared else rows
        return rows if rows >= feeds.rows else 0, users, tuple([array.shape[1:] for array in feeds.arrays.values()])

    def _load(self, dense: DeviceWeights) -> None:
        if self._weight_memory is None:
            memory = self._weight_memory = self._device.allocate(dense.size)
            self._weights = {n: DeviceTensor(memory.ptr + at, *kind) for n, (at, *kind) in dense.places.items()}  # type: ignore[arg-type]
        if dense.identity is not self._loaded:
            self._stream.copy(self._weight_memory.ptr, dense.copies[self.place - 1].ptr, dense.size)
            self._loaded = dense.identity

    def _replay(self, step: _Step, feeds: Feeds) -> list[Array]:
        for name, array in feeds.arrays.items():
            staged = step.feeds[name]
            if len(array) == len(staged):
                staged[...] = array
            else:
                staged[: len(array)] = array
                staged[len(array) :] = array[-1]  # padding is a copy of a real row
        step.launch()
        self._stream.wait()
        return [output[: feeds.rows].copy() for output in step.outputs]

    def _staged(self, feeds: Feeds) -> _Staging:
        staging = self._stage(feeds, self._scratch)
        self._scratch = staging.buffers
        return staging

    def _session_for(self, inputs: Mapping[str, DeviceTensor]) -> DenseSession:
        return self._tensorrt if self._tensorrt and self._engines and self._engines.covers(inputs) else self._session

    def _session_to_capture(self, inputs: Mapping[str, DeviceTensor]) -> DenseSession:
        if self._open_tensorrt and self._session_for(inputs) is self._tensorrt:
            return self._open_tensorrt()  # a capture is undefined once its context has been given other shapes
        self._captured_session = self._captured_session or self._stream.open_session(self._plan.dense.model)
        return self._captured_session

    def _run_uncaptured(self, feeds: Feeds) -> list[Array]:
        staging = self._staged(feeds)
        staging.queue()
        self._stream.wait()  # ONNX Runtime copies the inputs of its CPU nodes on another stream
        return self._session_for(staging.inputs).run(staging.inputs)

    def _capture_buckets(self, sample: Feeds, other: Feeds) -> dict[_Key, _Step]:
        """A capture that went wrong replays stale values in silence, so each is checked on other feeds."""
        sizes = {self._key(Feeds({}, rows, users))[:2] for rows in self._buckets for users in (1, rows)}
        steps = {}
        for rows, users in sorted(sizes, reverse=True):
            feeds = self._resized(sample, rows, users)
            steps[self._key(feeds)] = self._capture(feeds)
        tolerance = self._plan.lowering.tolerance if self._plan.lowering else _TOLERANCE
        for rows, users in sizes:
            feeds = self._resized(other, rows, users, shift=1)
            runs = (self._replay(steps[self._key(feeds)], feeds), self._run_uncaptured(feeds))
            got, wanted = ({port.name: a for port, a in zip(self._plan.outputs, run, strict=True)} for run in runs)
            if reason := disagreement(got, wanted, tolerance):
                raise DeviceError(f"the captured graph for {rows} rows is wrong: {reason}")
        return steps

    def _capture(self, feeds: Feeds) -> _Step:
        examples = dict(zip((port.name for port in self._plan.outputs), self._run_uncaptured(feeds), strict=True))
        staging = self._stage(feeds, None)
        offsets, size = lay_out({name: array.nbytes for name, array in examples.items()})
        host, memory = self._device.pinned(size), self._device.allocate(size)
        targets = {name: DeviceTensor(memory.ptr + offsets[name], a.dtype, a.shape) for name, a in examples.items()}
        run_dense = self._session_to_capture(staging.inputs).bind(staging.inputs, targets)

        def work() -> None:
            staging.queue()
            run_dense()
            self._stream.download(host, memory.ptr)

        def captured() -> Callable[[], None]:
            for _ in range(_WARM_RUNS):
                work()
                self._stream.wait()
            return self._stream.capture(work)

        outputs = [np.ndarray(array.shape, array.dtype, host, offsets[name]) for name, array in examples.items()]
        for _ in range(_CAPTURE_TRIES - 1):
            with suppress(DeviceError, InvalidRequestError):
                return _Step(staging.feeds, captured(), outputs, (staging, memory, run_dense))
        return _Step(staging.feeds, captured(), outputs, (staging, memory, run_dense))

    def _resized(self, feeds: Feeds, rows: int, users: int, shift: int = 0) -> Feeds:
        counts = {"rows": rows, "users": users}
        arrays = {n: a[(np.arange(counts[self._sides[n] or "rows"]) + shift) % len(a)] for n, a in feeds.arrays.items()}
        if OWNER in arrays:
            arrays[OWNER] %= users
        return Feeds(arrays, rows, users)

    def _stage(self, feeds: Feeds, buffers: _Buffers | None) -> _Staging:
        """Puts the feeds in pinned memory, in `buffers` if they fit. On the device the gathered blocks follow them."""
        arrays, blocks = feeds.arrays, self._plan.blocks
        leads = {b.name: arrays[b.name if b.name in arrays else b.name + HOST_PART].shape[:-1] for b in blocks}
        rows = {name: math.prod(lead) for name, lead in leads.items()}
        offsets, upload_bytes = lay_out({name: array.nbytes for name, array in arrays.items()})
        starts, block_bytes = lay_out({b.name: rows[b.name] * _width(b) * DTYPES[b.datatype].itemsize for b in blocks})
        if buffers is None or len(buffers.host) < upload_bytes or buffers.device_bytes < upload_bytes + block_bytes:
            host_bytes = max(upload_bytes, len(buffers.host) if buffers else 0)
            device_bytes = max(upload_bytes + block_bytes + 256, buffers.device_bytes if buffers else 0)
            buffers = _Buffers(self._device.pinned(host_bytes), self._device.allocate(device_bytes), device_bytes)
        base, upload = buffers.device.ptr, buffers.host[:upload_bytes]

        staged = {name: np.ndarray(a.shape, a.dtype, buffers.host, offsets[name]) for name, a in arrays.items()}
        for name, array in arrays.items():
            staged[name][...] = array
        inputs = {n: DeviceTensor(base + offsets[n], arrays[n].dtype, arrays[n].shape) for n in self._plan.dense_inputs}
        gathers = []
        for block in blocks:
            target, dtype = base + upload_bytes + starts[block.name], DTYPES[block.datatype]
            inputs.update(
                (n, DeviceTensor(target, dtype, leads[block.name] + shape)) for n, shape in block.views.items()
            )
            names = (block.name, block.name + HOST_PART)
            held, given = ((base + offsets[n], arrays[n].shape[-1]) if n in arrays else (0, 0) for n in names)
            sizes = rows[block.name], _width(block), dtype.itemsize
            gathers.append(Gather(target, self._columns[block.name].ptr, *sizes, *held, *given))

        def queue() -> None:
            self._stream.upload(base, upload)
            for job in gathers:
                self._stream.gather(job)

        return _Staging(buffers, staged, inputs | self._weights, queue)

    def _upload_columns(self, block: Block, tables: Mapping[str, Table]) -> Memory:
        described, pieces, given = list[tuple[int, int, int]](), 0, 0
        for table in (tables[lookup.table] for lookup in block.lookups for _ in range(lookup.per_row)):
            places = range(table.format.width)
            if table.home.on_gpu:
                described += [(pieces, place, table.format.code) for place in places]
                pieces += 1
            else:
                described += [(-1, given + place, PLAIN) for place in places]
                given += len(places)
        columns = np.array(described, np.int32)
        memory = self._device.allocate(columns.nbytes)
        self._stream.upload(memory.ptr, columns)
        self._stream.wait()
        return memory


def _width(block: Block) -> int:
    return sum(lookup.per_row * width for lookup, width in zip(block.lookups, block.widths, strict=True))
