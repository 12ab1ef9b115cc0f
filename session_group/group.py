"""A session group: one export, its versions, and the sessions that serve them."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np

from session_group.backends.interface import Backend
from session_group.backends.select import open_backend
from session_group.delta import Delta, TensorType, Vocabulary, nearest
from session_group.errors import DeltaError, InvalidRequestError, UnavailableError
from session_group.execution.ids import IdRules
from session_group.execution.inline import InlineSession, largest_tiny_request
from session_group.execution.program import Program
from session_group.execution.runner import Runner
from session_group.execution.session import Session
from session_group.machine import allowed_cpus
from session_group.options import GroupOptions
from session_group.plan import Plan, Port
from session_group.request import Request
from session_group.scheduling.batcher import Batcher
from session_group.scheduling.placement import Placement, place_sessions
from session_group.stored import Stored
from session_group.tables.budget import Budget
from session_group.tables.disk import Disk
from session_group.tables.layout import lay_out_tables
from session_group.tables.store import Memory
from session_group.tables.version import Version
from session_group.tensors import Array, quote
from session_group.versions.guards import Guards, all_finite, compare
from session_group.versions.history import History
from session_group.versions.warmup import Warmup

if TYPE_CHECKING:
    from session_group.execution.catalogue.ranking import CatalogueRanking, Query
    from session_group.execution.join import Joiner
    from session_group.features.item_store import ItemCounts
    from session_group.features.sets import FeatureSets
    from session_group.tables.remote.version import RemoteVersion

_GUARD_EXAMPLES = 8
_EXAMPLE_ROWS = 2
_GRACE_S = 5
_CATALOGUES_A_SESSION = 32  # requests that rank a whole catalogue, at once


@dataclass(frozen=True)
class Source:
    """A whole model. Its tensors are copied, so its files may change or go once the group is made.

    With `remote`, the tables that it has are `Fetched` tensors, and `vocabularies` need hold only a few keys each.
    """

    number: int
    plan: Plan
    tensors: Mapping[str, Stored | Array]
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)
    warmup: Sequence[Mapping[str, Array]] = ()
    remote: "RemoteVersion | None" = None


class SessionGroup:
    """`submit` may be called from any thread. All else belongs to one thread, which applies the updates.

    A group makes versions and runs them; its owner decides which of them callers get.
    Deltas may be applied before `start`, where they are guarded as usual but nothing is built for them.
    """

    optional_inputs: frozenset[str] = frozenset()  # a subclass that has any fills them in `submit`

    def __init__(
        self,
        source: Source,
        options: GroupOptions,
        make_backend: Callable[[Plan, GroupOptions, Sequence[Placement]], Backend] = open_backend,
    ) -> None:
        plan = self.plan = source.plan
        self._options, self._warmup = options, source.warmup
        placements = place_sessions(options, allowed_cpus())
        self._backend = make_backend(plan, options, placements)
        rules = IdRules(plan, source.vocabularies, options)
        rules.check_rows(plan, {name: tensor.shape for name, tensor in source.tensors.items()})
        memory = Memory(
            Budget(options.memory_budget_bytes),
            Disk(options.state_dir) if options.state_dir else None,
            self._backend.mirrors,
            options.load_threads,
        )
        types = {name: TensorType(source.tensors[name].dtype, source.tensors[name].shape) for name in plan.tables}
        room = memory.ram.free_bytes(), self._backend.free_device_bytes()
        stored = source.remote.source.tables if source.remote else ()
        self.tables = lay_out_tables(plan, types, source.vocabularies, options, *room, stored)
        self._program = Program(plan, rules, self.tables, options)
        self._output_names = {port.name for port in plan.outputs}
        remote = source.remote and self._with_cache(source.remote, source)
        self._history = History(plan, source.number, source.tensors, source.vocabularies, self.tables, memory, remote)
        # The plan's samples have this version's answers, unless stand-ins took the place of its tables.
        first, self._planned_number = self._history.held[0], None if remote else source.number
        self._guards = Guards(self._program, _guard_samples(source), options.max_score_drift)
        first.scores = self._guards.score(first)

        self._batcher = Batcher(len(placements), self._program.max_batch_rows, options)
        self.sessions = tuple(Session(n, placement, plan, self._batcher) for n, placement in enumerate(placements))
        self._readers = self.sessions
        self._inline: InlineSession | None = None
        self._started = False
        self._joiner: Joiner | None = None
        self._catalogues: WeakSet[CatalogueRanking] = WeakSet()

    def submit(self, request: Request, version: Version | None = None) -> None:
        """Checks a request, pins it to a version and queues it; a session then runs it and calls its sink.

        It raises at once, or else the sink is called later. The caller must keep `retain` from dropping `version`
        until this returns. By default that is the newest, which is safe only while no deltas are applied.
        """
        if request.catalogue is None:
            self._program.bind(request)
            if request.item_rows is not None and len(request.item_rows) != request.binding.rows:
                request.item_rows = None  # one item for many users
        for name in request.outputs:
            if name not in self._output_names:
                raise InvalidRequestError(f"the model has no output {quote(name)}; {nearest(name, self._output_names)}")
        request.pinned = version = version or self.newest
        version.pins.add(request)
        try:
            if self._batcher.queued or not (self._inline and self._inline.takes(request)):  # it never jumps a queue
                self._batcher.put(request)
        except BaseException:
            request.pinned = None
            version.pins.discard(request)
            raise

    def submit_all(self, requests: Sequence[Request], version: Version) -> list[Request]:
        """A cheaper `submit` for requests that have one priority and rank no catalogue. It refuses none.

        It returns those that it has not queued, which are to be given to `submit` one by one.
        """
        if self._inline or not self._batcher.may_take_all:
            return list(requests)
        bind, known, bound, left = self._program.bind, self._output_names, [], []
        for request in requests:
            try:
                bind(request)
            except Exception:
                left.append(request)
                continue
            if request.outputs and not known.issuperset(request.outputs):
                left.append(request)
            else:
                request.pinned = version
                bound.append(request)
        version.pins.update(bound)
        if not bound or self._batcher.put_all(bound):
            return left
        for request in bound:
            request.pinned = None
        version.pins.difference_update(bound)
        return list(requests)

    def join(self, request: Request, sets: "FeatureSets") -> None:
        """Fills the inputs that a request leaves out, before `submit`. Any thread may call it, and it never waits."""
        self.joiner(sets).join(request, sets, wait=False)
        request.fetched = None
        if store := self._program.item_store:
            request.item_rows = store.rows_for(request, sets)

    def rank_catalogue(self, request: Request, query: "Query", sets: "FeatureSets") -> None:
        """Makes a request one for the best of a feature set's keys. It comes before `submit`, in place of `join`."""
        from session_group.execution.catalogue.ranking import CatalogueRanking

        if self.plan.unbatched:
            raise InvalidRequestError(
                f"parameter candidates: the model cannot be ranked in pieces, since {self.plan.unbatched}; "
                "send the candidates' keys instead"
            )
        if len(self._catalogues) >= (most := _CATALOGUES_A_SESSION * len(self.sessions)):
            raise UnavailableError(f"the model is overloaded: {most} requests are ranking a whole catalogue", 0.1)
        request.catalogue = ranking = CatalogueRanking(query, sets, self._program, self.joiner(sets).join)
        request.binding, request.defer = ranking.binding, None
        self._catalogues.add(ranking)

    def joiner(self, sets: "FeatureSets") -> "Joiner":
        joiner = self._joiner
        if joiner is None or joiner.schemas is not sets.schemas:
            from session_group.execution.join import Joiner  # only a model with features pays for the kernel

            joiner = self._joiner = Joiner(
                sets.schemas, self.inputs, self.plan, self._options, self.check_layout, self.optional_inputs
            )
        return joiner

    def check_layout(self, layout_key: bytes) -> None:
        """Raises if `submit` would refuse these names, types and shapes, whatever their values."""
        self._program.check_layout(layout_key)

    def start(self) -> None:
        """Returns once every session is warm and has given the right answers."""
        if self._started:
            return
        self._started = True
        try:
            for version in self._history.held:
                self._prepare(version)
            newest = self.newest
            warmup = Warmup(self._program, self._warmup, newest, self._guards, newest.number == self._planned_number)
            warming = [session.start(partial(self._warmed_runner, warmup)) for session in self.sessions]
            wait(warming)
            for future in warming:
                future.result()
            self._open_inline_session(warmup)
        except BaseException:
            self.close()
            raise

    def why_device_disagrees(self) -> str | None:
        """Tries the samples on the backend, before `start`, and keeps nothing."""
        dense = self._backend.prepare({name: self.newest.weights[name] for name in self.plan.dense.weights})
        trial = replace(self.newest, dense=dense)
        warmup = Warmup(self._program, (), trial, self._guards, trial.number == self._planned_number)
        runner = Runner(self._program, self._backend.open(0, self.tables))
        return warmup.disagreement(runner, 2 * self._backend.tolerance)

    def apply(self, number: int, parent: int, delta: Delta) -> Version:
        """Makes the newest version from a retained one. If it raises, no request ever sees any of the delta."""
        try:
            return self._history.extend(self._history.find(parent), number, delta, self._guards, self._prepare)
        except Exception:
            running = [(session, session.batches) for session in self._readers if session.running]
            if _comes_true(lambda: all(not s.running or s.batches != batches for s, batches in running)):
                self._history.store.reclaim_aborted()
            raise

    def retain(self, numbers: Collection[int]) -> None:
        """Keeps these versions and the newest. Others are freed here, now or once no request is pinned to them."""
        self._history.drop_all_but(numbers)

    def raise_floor(self, floor: int) -> None:
        """Drops the changed rows that the remote store has absorbed, up to this ancestor of the newest version."""
        self._history.raise_floor(floor)

    def check_as_successor(self, parent: "SessionGroup", before: Version) -> None:
        """The guards for a whole new export, against a version of the group that it follows."""
        if self._history.bad_values > parent._history.bad_values:
            raise DeltaError(f"{self._history.bad_values} of its weights are NaN, or are infinite or huge in a table")
        scores = parent._guards.score_others(before, self._guards.samples)
        compare(scores, self.newest.scores, self._options.max_score_drift)
        # The parent's samples too, where they still run: an export that scores nothing finite has none of its own.
        after = self._guards.score_others(self.newest, parent._guards.samples)
        pairs = zip(before.scores, after, strict=True)
        compare([old if new else None for old, new in pairs], after, None)

    def close(self) -> None:
        """Answers what is waiting, then ends the sessions."""
        self._batcher.close()
        for session in self.sessions:
            session.join(self._options.max_batch_s)
        _comes_true(lambda: not any(version.pins for version in self._history.held))  # those on an event loop

    def why_not_live(self) -> str | None:
        """A fault that only a restart can mend."""
        if (running_s := self._batcher.longest_running_s()) > self._options.max_batch_s:
            return (
                f"a session has been on one batch for {running_s:.0f} s; max_batch_s is {self._options.max_batch_s:g}"
            )
        return next((f"session {s.number} has failed: {s.failure}" for s in self.sessions if s.failure), None)

    def device_bytes(self, session: int) -> int | None:
        """What the tables take on a session's GPU."""
        gpu = self._readers[session].placement.gpu
        return (
            None
            if gpu is None
            else sum(size for name, (_, size) in self.table_sizes().items() if self.tables[name].home.on_gpu)
        )

    @property
    def working_sessions(self) -> list[Session]:
        """`sessions`, and the event loop once it has run a request."""
        return [session for session in self._readers if session.requests or session in self.sessions]

    @property
    def looks_sound(self) -> bool:
        """Whether the guards that need no parent found nothing."""
        return not self._history.bad_values and all_finite(self.newest.scores)

    @property
    def scores_nan(self) -> bool:
        """For a sample. An infinite score may be the model's own mask."""
        return any(np.isnan(output).any() for outputs in self.newest.scores for output in (outputs or {}).values())

    @property
    def has_bad_weights(self) -> bool:
        return bool(self._history.bad_values)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """As callers send them: a keyed input has the type of its keys."""
        return self._program.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.plan.outputs

    @property
    def options(self) -> GroupOptions:
        return self._options

    @property
    def newest(self) -> Version:
        return self._history.held[-1]

    @property
    def queued_requests(self) -> int:
        return self._batcher.queued

    @property
    def table_bytes(self) -> int:
        return self._history.store.memory.ram.used_bytes

    def example_request(self) -> dict[str, Array] | None:
        """A small request that shows callers what to send. It is made from one that the model has answered."""
        if not self._guards.samples:
            return None
        offsets, arrays = {bag.offsets for bag in self.plan.bags}, dict(self._guards.samples[0])
        if not (self.plan.unbatched or offsets):
            arrays = {name: array[:_EXAMPLE_ROWS] if array.ndim else array for name, array in arrays.items()}
        # A warm-up request may be a real user's, so only the least value of each input is shown.
        hidden = [name for name, array in arrays.items() if self._warmup and array.size and name not in offsets]
        return arrays | {name: np.full_like(arrays[name], np.sort(arrays[name], None)[0]) for name in hidden}

    def table_sizes(self) -> dict[str, tuple[int, int]]:
        """Each lifted table's rows and bytes, in the newest version."""
        return self._history.store.sizes(self.newest.view)

    def item_counts(self) -> "ItemCounts | None":
        """None if it has no item store."""
        return store.counts() if (store := self._program.item_store) else None

    def unknown_ids(self) -> Counter[str]:
        return sum((session.unknown_ids for session in self._readers), Counter())

    def _with_cache(self, remote: "RemoteVersion", source: Source) -> "RemoteVersion":
        formats = {name: table.format for name, table in self.tables.items() if table.home.remote}
        sizes = {name: source.tensors[name].shape[0] for name in formats}
        keyed = {name: self.plan.keyed_tables[one.inputs[0]][0] for name, one in source.vocabularies.items()}
        keys = {name: source.tensors[table].shape[0] for name, table in keyed.items()}
        return remote.for_serving(formats, sizes, keys, self._options.hot_rows_bytes)

    def _prepare(self, version: Version) -> None:
        if self._started and version.dense is None:
            twin = next((v for v in self._history.held if v.weights is version.weights and v.dense is not None), None)
            version.dense = (
                twin.dense if twin else self._backend.prepare({n: version.weights[n] for n in self.plan.dense.weights})
            )

    def _warmed_runner(self, warmup: Warmup, session: int) -> Runner:
        runner = Runner(self._program, self._backend.open(session, self.tables))
        warmup.run(runner, 2 * self._backend.tolerance, self._batcher.cost)
        return runner

    def _open_inline_session(self, warmup: Warmup) -> None:
        """Only where nobody has said where requests must run, and nothing can make one wait for a row."""
        options = self._options
        placed = options.sessions or options.threads or options.cpusets or options.selection != "least_busy"
        may_wait = self.newest.remote or any(table.home.on_disk for table in self.tables.values())
        if placed or may_wait or options.backend != "cpu" or self.plan.unbatched or not warmup.samples:
            return
        runner = Runner(self._program, self._backend.open(0, self.tables))
        if max_bytes := largest_tiny_request(runner, self.newest, warmup.samples):
            session = Session(len(self.sessions), Placement(1, (), None), self.plan, self._batcher)
            session.device = "cpu, on the event loop"
            self._inline = InlineSession(session, runner, max_bytes, self._program.max_batch_rows)
            self._readers = (*self.sessions, session)


def _comes_true(condition: Callable[[], bool]) -> bool:
    """Waits for it, at most for the grace period."""
    deadline = time.monotonic() + _GRACE_S
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return met


def _guard_samples(source: Source) -> list[Mapping[str, Array]]:
    """The user's warm-up requests or, without any, the plan's samples with keys in place of row numbers."""
    if source.warmup:
        return list(source.warmup[:_GUARD_EXAMPLES])
    samples = [sample.inputs.arrays() for sample in sorted(source.plan.samples, key=lambda s: len(s.inputs.data))[-2:]]
    for vocabulary in source.vocabularies.values():
        keys = vocabulary.keys if len(vocabulary.keys) else np.array(["" if vocabulary.kind == "string" else 0])
        for sample in samples:
            sample.update((name, keys[sample[name] % len(keys)]) for name in vocabulary.inputs)
    return list(samples)
