"""Ranks every key of a feature set for one user, exactly.

The work is done in turns of a few milliseconds, between which the request waits in the queue like any other. It stays
pinned to one version of the model, and holds one version of each feature set.
"""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from session_group.backends.interface import Feeds
from session_group.delta import key_codes
from session_group.errors import InvalidRequestError, NotOnDeviceError, TooLargeError, UnknownIdError
from session_group.execution.catalogue.best import Best
from session_group.execution.join import Joined
from session_group.execution.program import Program
from session_group.execution.runner import Runner
from session_group.features.item_store import PRESENT, SKIPPED
from session_group.features.sets import FeatureSets, FeatureVersion
from session_group.plan import OWNER
from session_group.request import Request
from session_group.tables.version import Version
from session_group.tensors import Array, Layout, Tensor, datatype_of, pack, quote, unpack

_TURN_S = 0.002
_IN_PLACE_BYTES, _IN_PLACE_BLOCKS = 2**20, 32  # of the largest value computed from kept ones in one call, and its rows
_NO_ROWS = np.empty(0, np.int64)

_serials: WeakKeyDictionary[FeatureVersion, int] = WeakKeyDictionary()  # numbers can come again after a reload
_next_serial = itertools.count(1)


class Query(NamedTuple):
    key: str  # of the feature set
    k: int
    score: Callable[[Mapping[str, Array]], Array]  # from the outputs, a number for each row
    allows: Callable[[Array], Array] | None  # for each of some rows of the set, whether it may be returned
    exclude_input: str  # the request's input, if it has one of this name, whose keys may not
    keys_output: str
    scores_output: str | None  # if the scores are not one of the outputs already


class _SetsRead(Joined):
    """Names the versions of the feature sets in the reply."""

    def __init__(self, numbers: set[tuple[str, int]]) -> None:
        self.filled, self.numbers = {}, tuple(sorted(numbers))


class _Turn(NamedTuple):
    rows: int
    row_shapes: object


class CatalogueRanking:
    """One request's progress. Any session may take its next turn, but only one at a time."""

    def __init__(
        self, query: Query, sets: FeatureSets, program: Program, join: Callable[[Request, FeatureSets], None]
    ) -> None:
        self._query, self._sets, self._program, self._join = query, sets, program, join
        self._catalogue = sets.by_key[query.key]
        self._best = Best(query.k, self._catalogue.keys)
        self._inputs = {port.name for port in program.plan.inputs}
        self._next_row: int | None = None
        self._token = 0  # marks the store's blocks that hold this catalogue, if the model can read them in place
        self._user: dict[int, dict[str, Array]] = {}  # the user's feeds for doing so, by the place that they point into
        self.scored = self.skipped = 0  # items
        self.unknown_ids: Counter[str] = Counter()
        # To the queue, a turn is a full batch of rows that no other request can join.
        self.binding = _Turn(program.max_batch_rows, object())

    def take_turn(self, runner: Runner, request: Request) -> bool:
        """Returns whether the request now has its results."""
        version, until = request.pinned, time.monotonic() + _TURN_S
        if self._next_row is None:
            self._begin(request, version)
        start = self._next_row or 0
        while start < self._catalogue.size:
            self._next_row = start = self._in_place(runner, version, start) or self._block(runner, version, start)
            if start < self._catalogue.size and time.monotonic() > until:
                return False
        keys, scores, outputs = self._best.result() or self._nothing(runner, version)
        if self._query.scores_output:
            outputs[self._query.scores_output] = scores
        outputs[self._query.keys_output] = keys
        request.results = [Tensor.of(name, array) for name, array in outputs.items()]
        with contextlib.suppress(TooLargeError):  # the prediction log wants the inputs that go with these outputs
            best = self._joined(keys)
            request.layout_key, request.data = best.layout_key, best.data
        if self._query.key in self._inputs:
            self.unknown_ids[self._query.key] += self.skipped
        return True

    def _begin(self, request: Request, version: Version) -> None:
        """Checks the caller's own inputs, so that whatever fails later is an item's fault."""
        plan, key = self._program.plan, self._query.key
        sent = unpack(Layout.from_key(request.layout_key), request.data)
        self._excluded = self._rows_of(sent.pop(self._query.exclude_input, _NO_ROWS))
        if key in sent:
            raise InvalidRequestError(
                f"parameter candidates: every key of {quote(key)} is ranked, so leave that input out; "
                f"keys to skip go in the input {quote(self._query.exclude_input)}"
            )
        in_bags = {name for bag in plan.bags for name in (bag.ids, bag.offsets, bag.scales)}
        for name, array in sent.items():
            if name not in in_bags and array.shape[:1] not in ((), (1,)):
                raise InvalidRequestError(
                    f"input {quote(name)} has {len(array)} rows; under the parameter candidates, give each input one"
                )
        self._sent = pack(sent)
        self._outputs = request.outputs or tuple(port.name for port in plan.outputs)
        joined = self._piece(_NO_ROWS).features
        request.features = _SetsRead({(key, self._catalogue.number), *(joined.numbers if joined else ())})
        self._varying, keys = {key}, {key}  # the inputs that follow from an item's key, and the sets that fill them
        for name, fill in joined.filled.items() if joined else ():
            if fill.by in self._varying:
                self._varying.add(name)
                keys.add(fill.key)
        if self._varying.isdisjoint(self._inputs):
            raise InvalidRequestError(f"parameter candidates: no input of the model is filled by {quote(key)}")
        side, store = plan.items, self._program.item_store
        self._stored = bool(store and side and side.key == key and self._varying.issuperset(side.inputs))
        shared = {*plan.shared_inputs(), *(piece.source for piece in plan.columns if piece.name in plan.shared)}
        if self._stored and side and side.one_user and self._varying.isdisjoint(shared):
            serials = [_serials.setdefault(self._sets.by_key[one], next(_next_serial)) for one in sorted(keys)]
            self._token = hash((version.item_stamp, *serials, *sorted(self._varying))) or 1

    def _block(self, runner: Runner, version: Version, start: int) -> int:
        """Scores one block as a request by id would be scored, and returns its end."""
        store, stop = self._program.item_store, start + self._program.block_rows
        rows = self._catalogue.rows_between(start, stop)
        # A block can be read in place next time only if all of it is kept now, whatever this caller wants of it.
        whole = bool(self._token and store and min(stop, self._catalogue.size) <= store.slots)
        given, exact_rows = rows if whole else rows[self._wanted(rows)], runner.exact_rows
        rows, outputs = self._run(runner, version, given)
        skipped = np.setdiff1d(given, rows, assume_unique=True) if len(rows) < len(given) else _NO_ROWS
        self.skipped += int(self._wanted(skipped).sum())
        if not len(rows):
            return stop
        self.scored += len(rows)
        self._offer(outputs, lambda places: rows[places], self._wanted if whole else None)
        items = runner.items
        if self._token and items and len(items.tags) == len(rows) and runner.exact_rows == exact_rows:
            if whole:
                items.store.verify(self._token, rows, items.tags, skipped)
            side, place = self._program.plan.items, runner.executor.place
            if place not in self._user and side and side.one_user:
                names = items.executor.one_user_feeds
                self._user[place] = {n: items.arrays[n].copy() for n in names if n not in (OWNER, *side.kept)}
        return stop

    def _in_place(self, runner: Runner, version: Version, start: int) -> int:
        """Scores a stretch of verified blocks straight from the store, and returns its end, or 0 if there is none."""
        side, items, user = self._program.plan.items, runner.items, self._user.get(runner.executor.place)
        if user is None or not (side and side.one_user and items and items.executor.one_user):
            return 0
        store = items.store
        blocks = min(_IN_PLACE_BLOCKS, max(1, _IN_PLACE_BYTES // (side.one_user_row_bytes * store.block_rows or 1)))
        end = min(self._catalogue.size, start + blocks * store.block_rows)
        with store.reading(self._token, start, end) as stop:
            if (count := stop - start) < self._program.plan.min_rows or count < 1:
                return 0
            arrays = user | {name: values[start:stop] for name, values in store.values.items()}
            if OWNER in side.one_user.inputs:
                arrays[OWNER] = np.zeros(count, np.int64)
            try:
                outputs = items.executor.one_user.run(version, Feeds(arrays, count, 1))
            except (TooLargeError, NotOnDeviceError):
                self._token, self._user = 0, {}
                return 0
            states = store.states[start:stop]
            self._offer(
                outputs, lambda places: places + start, lambda r: (store.states[r] == PRESENT) & self._wanted(r)
            )
            if (hits := int(np.count_nonzero(states == PRESENT))) < count:
                self.skipped += int(self._wanted(np.flatnonzero(states == SKIPPED) + start).sum())
            store.count_hits(hits)
            self.scored += hits
        return stop

    def _run(self, runner: Runner, version: Version, rows: Array) -> tuple[Array, list[Array]]:
        """Those of the rows that can be looked up, and their outputs."""
        if not len(rows):
            return rows, []
        try:
            outputs = runner.run([self._piece(rows)], len(rows), version)
        except UnknownIdError:
            if len(rows := self._joinable(rows)):
                rows = rows[~runner.refused_rows(self._piece(rows), version, self._varying)]
            if not len(rows):
                return rows, []
            outputs = runner.run([self._piece(rows)], len(rows), version)  # an error now is the user's
        self.unknown_ids.update(runner.unknown_ids)
        return rows, outputs

    def _joinable(self, rows: Array) -> Array:
        """Without the items that hold a key which another feature set lacks."""
        try:
            self._piece(rows)
        except UnknownIdError:
            return np.concatenate(list(map(self._joinable, np.array_split(rows, 2)))) if len(rows) > 1 else _NO_ROWS
        return rows

    def _joined(self, keys: Array) -> Request:
        """The caller's inputs and some items, with their features."""
        (sent, data), (own, packed) = self._sent, pack({self._query.key: keys})
        piece = Request(Layout((*sent.entries, *own.entries)).key, data + packed, lambda _: None)
        self._join(piece, self._sets)
        return piece

    def _piece(self, rows: Array) -> Request:
        piece = self._joined(self._catalogue.keys(rows))
        self._program.bind(piece)
        store = self._program.item_store
        # Rows past the last slot would push out the first ones, and a second pass would then find none of them.
        piece.item_rows = np.where(rows < store.slots, rows, -1) if len(rows) and store and self._stored else None
        return piece

    def _offer(
        self, outputs: list[Array], rows_at: Callable[[Array], Array], allows: Callable[[Array], Array] | None
    ) -> None:
        named = {port.name: output for port, output in zip(self._program.plan.outputs, outputs, strict=True)}
        named = {name: named[name] for name in self._outputs}
        scores = self._query.score(named)
        places = self._best.contenders(scores)
        if allows and len(places):
            places = places[allows(rows_at(places))]
        self._best.add(rows_at(places), scores, named, places)

    def _wanted(self, rows: Array) -> Array:
        wanted = np.ones(len(rows), bool)
        if len(self._excluded):
            wanted = self._excluded.take(np.searchsorted(self._excluded, rows), mode="clip") != rows
        return wanted & self._query.allows(rows) if self._query.allows and len(rows) else wanted

    def _rows_of(self, keys: Array) -> Array:
        """In order. A key that the set lacks has none."""
        stored = self._catalogue.schema.columns[0]
        if keys.size and keys.dtype.kind not in ("O" if stored.is_text else "iu"):
            raise InvalidRequestError(
                f"input {quote(self._query.exclude_input)} is {datatype_of(keys)}, but the features of "
                f"{quote(stored.name)} have {stored.datatype} keys"
            )
        return np.sort(self._catalogue.find(key_codes(keys.ravel()))) if keys.size else _NO_ROWS

    def _nothing(self, runner: Runner, version: Version) -> tuple[Array, Array, dict[str, Array]]:
        empty = runner.answer(self._piece(_NO_ROWS), version, "strict")
        return self._catalogue.keys(_NO_ROWS), np.empty(0, np.float32), {name: empty[name] for name in self._outputs}
