"""One session's dense graph, or one part of it, on a GPU.

For each bucket of batch sizes it captures one CUDA graph: copy in, gather, dense graph, copy out. Row addresses
are data and the dense weights are bound buffers, so neither a delta nor a growing table needs a new capture.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from session_group.accuracy.compare import disagreement
from session_group.backends.cuda.buffers import Buffers, GrowingBuffers, lay_out
from session_group.backends.cuda.context import SessionContext
from session_group.backends.cuda.fill import Targets
from session_group.backends.cuda.fixed_shapes import with_fixed_shapes
from session_group.backends.device import TENSORRT, DenseSession, DeviceTensor, Gather, Memory, Stream
from session_group.backends.interface import HOST_PART, Feeds
from session_group.backends.tensorrt.provider import Engines, tensorrt_buckets
from session_group.errors import DeviceError, FreshrankError, NotOnDeviceError, TooLargeError
from session_group.options import GroupOptions
from session_group.plan import OWNER, USER_PREFIX, Block, Part, Plan, Side
from session_group.tables.formats import PLAIN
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


class _NotCapturableError(Exception):
    """Whatever the bucket."""


class _Staging(NamedTuple):
    buffers: Buffers
    feeds: Targets  # in the pinned memory
    inputs: dict[str, DeviceTensor]  # the dense graph's
    upload: Array
    gathers: list[Gather]

    def queue(self, stream: Stream) -> None:
        stream.upload(self.buffers.device.ptr, self.upload)
        for job in self.gathers:
            stream.gather(job)


class _Step(NamedTuple):
    feeds: Targets
    launch: Callable[[], None]
    outputs: list[Array]
    owns: tuple[object, ...]


class CudaExecutor:
    def __init__(
        self,
        plan: Plan,
        part: Part,
        outputs: Sequence[str],
        context: SessionContext,
        options: GroupOptions,
        engines: Engines | None = None,
    ) -> None:
        self._plan, self._part, self._outputs, self._context, self._tf32 = plan, part, outputs, context, options.tf32
        self._device, self._stream, self._caches = context.device, context.stream, context.caches
        self._gpu, self.place, self._max_bytes = context.gpu, context.place, options.max_batch_bytes
        self._session = self._stream.open_session(part.dense.model, tf32=self._tf32)
        self._captured_session: DenseSession | None = None  # see DenseSession for why it is another
        self._engines = engines
        self._tensorrt: DenseSession | None = None  # for uncaptured runs
        self._open_tensorrt: Callable[[], DenseSession] | None = None  # while warming
        self._blocks = [block for block in plan.blocks if not block.views.keys().isdisjoint(part.inputs)]
        self._given = [name for name in part.inputs if not any(name in block.views for block in self._blocks)]
        self._sides: dict[str, Side] = {n: "users" if n.startswith(USER_PREFIX) else "rows" for n in self._given}
        for block in self._blocks:
            homes = [context.tables[lookup.table].home for lookup in block.lookups]
            self._sides.update((block.name + HOST_PART * (not home.read_on_gpu), block.side) for home in homes)
        self.inputs = tuple(self._sides)
        self._has_users = "users" in self._sides.values()
        self._columns = {block.name: self._upload_columns(block) for block in self._blocks}
        if self._caches:
            self._caches.add(self._blocks)
        doublings = (_SMALLEST_BUCKET << n for n in range(32))
        largest = max(options.max_batch_rows, plan.min_rows)
        self._buckets = tensorrt_buckets(largest) if engines else [*(n for n in doublings if n < largest), largest]
        self._steps: dict[_Key, _Step] = {}
        self._uncaptured = plan.unbatched if options.cuda_graphs else "cuda_graphs is off"
        if None in self._sides.values():
            self._uncaptured = self._uncaptured or "a lookup's first axis is not the batch"
        self._scratch = GrowingBuffers(self._device)

    def describe(self) -> str:
        nodes = self._tensorrt.nodes if self._tensorrt else {}
        share = f", TensorRT has {nodes[TENSORRT]} of {sum(nodes.values())} nodes" if nodes else ""
        reason = self._uncaptured or (None if self._steps else "no sample")
        return f"cuda:{self._gpu}{share}" + (f", {'partly ' * bool(self._steps)}uncaptured: {reason}" if reason else "")

    def run(self, version: Version, feeds: Feeds) -> list[Array]:
        """Nothing is left queued, even by a failure, so the caller may let go of the version."""
        context = self._context
        if context.failure:
            raise DeviceError(context.failure)
        try:
            try:
                context.load(version.dense)
                step = self._steps.get(self._key(feeds)) if self._steps else None
                return self._replay(step, version, feeds) if step else self._run_uncaptured(version, feeds)
            except Exception:
                self._stream.wait()  # after a fault this fails too, whatever the runtime called its error
                raise
        except DeviceError as error:
            context.failure = str(error)
            raise

    def warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        if self._engines is None:
            return self._warm(version, samples)
        with self._engines.opener(self._stream, self._device.identity()) as self._open_tensorrt:
            self._tensorrt = self._open_tensorrt()
            return self._warm(version, samples)

    def _warm(self, version: Version, samples: Sequence[Feeds]) -> None:
        self._context.load(version.dense)
        forms: dict[tuple[Shape, ...], list[Feeds]] = {}
        for feeds in samples:
            self._run_uncaptured(version, feeds)
            forms.setdefault(self._key(feeds)[2], []).append(feeds)
        if self._uncaptured:
            return
        for alike in list(forms.values())[:_MAX_FORMS]:
            self._capture_buckets(version, alike[0], alike[-1])
        if self._uncaptured:
            _log.warning("a session runs on %s", self.describe())

    def _key(self, feeds: Feeds) -> _Key:
        rows = self._buckets[min(bisect_left(self._buckets, feeds.rows), len(self._buckets) - 1)]
        few = max(1, rows // _FEW_USERS)
        users = few if feeds.users <= few and self._has_users else rows
        return rows if rows >= feeds.rows else 0, users, tuple([array.shape[1:] for array in feeds.arrays.values()])

    def _replay(self, step: _Step, version: Version, feeds: Feeds) -> list[Array]:
        self._fill(step.feeds, version, feeds)
        step.launch()
        self._finish()
        return [_copied(output[: feeds.rows]) for output in step.outputs]

    def _fill(self, staged: Targets, version: Version, feeds: Feeds) -> None:
        staged.fill(feeds.arrays)
        if self._caches:
            cells = {name: staged.arrays[name][: len(a)] for name, a in feeds.arrays.items() if name in self._columns}
            self._caches.find(version.view, cells)
            staged.fill(cells)

    def _finish(self) -> None:
        if self._caches:
            self._caches.admit()  # while the device runs the batch
        self._stream.wait()

    def _session_for(self, inputs: Mapping[str, DeviceTensor]) -> DenseSession:
        return self._tensorrt if self._tensorrt and self._engines and self._engines.covers(inputs) else self._session

    def _session_to_capture(self, inputs: Mapping[str, DeviceTensor]) -> DenseSession:
        session, model = self._session_for(inputs), self._part.dense.model
        if session is self._session and session.why_not_capturable:
            # Arithmetic on free sizes runs on the CPU. With this bucket's sizes it folds into constants.
            session = self._stream.open_session(with_fixed_shapes(model, inputs), tf32=self._tf32)
        if session.why_not_capturable:
            raise _NotCapturableError(session.why_not_capturable)
        if self._open_tensorrt and session is self._tensorrt:
            return self._open_tensorrt()  # a capture is undefined once its context has been given other shapes
        if session is self._session:
            session = self._captured_session or self._stream.open_session(model, tf32=self._tf32)
            self._captured_session = session
        return session

    def _run_uncaptured(self, version: Version, feeds: Feeds) -> list[Array]:
        # Some of CUDA's kernels refuse an empty value, and some read through its null pointer.
        if not all(array.size for array in feeds.arrays.values()):
            raise NotOnDeviceError("an input is empty")
        staging = self._stage(feeds, self._scratch.at_least)
        self._fill(staging.feeds, version, feeds)
        staging.queue(self._stream)
        self._finish()  # ONNX Runtime copies the inputs of its CPU nodes on another stream
        return self._session_for(staging.inputs).run(staging.inputs)

    def _capture_buckets(self, version: Version, sample: Feeds, other: Feeds) -> None:
        """A bucket that fails runs uncaptured, and the others keep their graphs."""
        sizes = {self._key(Feeds({}, rows, users))[:2] for rows in self._buckets for users in (1, rows)}
        steps = {}
        for rows, users in sorted(sizes, reverse=True):
            try:
                steps[rows, users] = self._capture(version, self._resized(sample, rows, users))
            except _NotCapturableError as error:
                self._uncaptured = str(error)
                break
            except FreshrankError as error:
                self._uncaptured = f"for {rows} rows, {error}"
                self._stream.wait()
                with suppress(FreshrankError):  # ONNX Runtime reports a capture's error once more, in its next run
                    self._run_uncaptured(version, sample)
        # A capture that went wrong replays stale values in silence, so each is checked on other feeds.
        tolerance = self._plan.lowering.tolerance if self._plan.lowering else _TOLERANCE
        for (rows, users), step in steps.items():
            feeds = self._resized(other, rows, users, shift=1)
            runs = (self._replay(step, version, feeds), self._run_uncaptured(version, feeds))
            got, wanted = (dict(zip(self._outputs, run, strict=True)) for run in runs)
            if reason := disagreement(got, wanted, tolerance):
                self._uncaptured = f"the captured graph for {rows} rows is wrong: {reason}"
            else:
                self._steps[self._key(feeds)] = step

    def _capture(self, version: Version, feeds: Feeds) -> _Step:
        examples = dict(zip(self._outputs, self._run_uncaptured(version, feeds), strict=True))
        staging = self._stage(feeds, partial(Buffers.on, self._device))
        self._fill(staging.feeds, version, feeds)
        offsets, size = lay_out({name: array.nbytes for name, array in examples.items()})
        host, memory, _ = Buffers.on(self._device, size, size)
        targets = {name: DeviceTensor(memory.ptr + offsets[name], a.dtype, a.shape) for name, a in examples.items()}
        self._stream.wait()
        run_dense = self._session_to_capture(staging.inputs).bind(staging.inputs, targets)

        def work() -> None:
            staging.queue(self._stream)
            run_dense()
            self._stream.download(host, memory.ptr)

        def captured() -> Callable[[], None]:
            for _ in range(_WARM_RUNS):
                work()
                self._stream.wait()
            return self._stream.capture(work)

        outputs = [np.ndarray(array.shape, array.dtype, host, offsets[name]) for name, array in examples.items()]
        owns = staging, memory, run_dense
        for _ in range(_CAPTURE_TRIES - 1):
            with suppress(FreshrankError):
                return _Step(staging.feeds, captured(), outputs, owns)
        return _Step(staging.feeds, captured(), outputs, owns)

    def _resized(self, feeds: Feeds, rows: int, users: int, shift: int = 0) -> Feeds:
        counts = {"rows": rows, "users": users}
        arrays = {n: a[(np.arange(counts[self._sides[n] or "rows"]) + shift) % len(a)] for n, a in feeds.arrays.items()}
        if OWNER in arrays:
            arrays[OWNER] %= users
        return Feeds(arrays, rows, users)

    def _stage(self, feeds: Feeds, get_buffers: Callable[[int, int], Buffers]) -> _Staging:
        """Gives the feeds their places in pinned memory. On the device the gathered blocks follow them."""
        arrays, blocks = feeds.arrays, self._blocks
        leads = {b.name: arrays[b.name if b.name in arrays else b.name + HOST_PART].shape[:-1] for b in blocks}
        rows = {name: math.prod(lead) for name, lead in leads.items()}
        offsets, upload_bytes = lay_out({name: array.nbytes for name, array in arrays.items()})
        starts, block_bytes = lay_out({b.name: rows[b.name] * _width(b) * DTYPES[b.datatype].itemsize for b in blocks})
        if block_bytes > self._max_bytes:  # the host counted only their addresses, and buffers never shrink
            raise TooLargeError(f"the batch looks up {block_bytes} bytes of rows; max_batch_bytes is {self._max_bytes}")
        buffers = get_buffers(upload_bytes, upload_bytes + block_bytes + 256)
        base, upload = buffers.device.ptr, buffers.host[:upload_bytes]

        staged = {name: np.ndarray(a.shape, a.dtype, buffers.host, offsets[name]) for name, a in arrays.items()}
        inputs = {n: DeviceTensor(base + offsets[n], arrays[n].dtype, arrays[n].shape) for n in self._given}
        gathers = []
        for block in blocks:
            target, dtype = base + upload_bytes + starts[block.name], DTYPES[block.datatype]
            views = [name for name in block.views if name in self._part.inputs]
            inputs.update((name, DeviceTensor(target, dtype, leads[block.name] + block.views[name])) for name in views)
            names = (block.name, block.name + HOST_PART)
            held, given = ((base + offsets[n], arrays[n].shape[-1]) if n in arrays else (0, 0) for n in names)
            sizes = rows[block.name], _width(block), dtype.itemsize
            gathers.append(Gather(target, self._columns[block.name].ptr, *sizes, *held, *given))

        inputs.update((name, self._context.weights[name]) for name in self._part.dense.weights)
        return _Staging(buffers, Targets(staged), inputs, upload, gathers)

    def _upload_columns(self, block: Block) -> Memory:
        tables = self._context.tables
        described, pieces, given = list[tuple[int, int, int]](), 0, 0
        for table in (tables[lookup.table] for lookup in block.lookups for _ in range(lookup.per_row)):
            places = range(table.format.width)
            if table.home.read_on_gpu:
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


def _copied(array: Array) -> Array:
    """`array.copy()` would hand the GIL over."""
    return np.ndarray(array.shape, array.dtype, bytearray(array.data))


def _width(block: Block) -> int:
    return sum(lookup.per_row * width for lookup, width in zip(block.lookups, block.widths, strict=True))
