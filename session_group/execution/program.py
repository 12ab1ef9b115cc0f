"""What all of a group's runners have in common, and how a request is made ready for them."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from session_group.backends.cpu.backend import Reference
from session_group.backends.runtime import CpuGraph
from session_group.errors import InvalidRequestError
from session_group.execution.binding import Signature
from session_group.execution.ids import IdRules, KeyMode
from session_group.execution.length_padding import LengthPadder
from session_group.options import GroupOptions
from session_group.plan import Bag, Plan
from session_group.request import Request
from session_group.tables import pooling
from session_group.tables.store import Table
from session_group.tensors import MAX_ELEMENTS, Array, Shape, pack, quote

if TYPE_CHECKING:
    from session_group.features.item_store import ItemStore

_BLOCK_ROWS = 1024


class Program:
    def __init__(self, plan: Plan, rules: IdRules, tables: Mapping[str, Table], options: GroupOptions) -> None:
        self.plan, self.rules, self.tables = plan, rules, tables
        self.max_batch_bytes = limit = options.max_batch_bytes
        self.index = CpuGraph(plan.index_graph, max_bytes=limit) if plan.index_graph and not plan.id_steps else None
        self.exact: Reference | None = None  # in FP32 on the CPU, for what low precision or a GPU cannot answer
        if plan.lowering or options.backend != "cpu":
            self.exact = Reference(plan.lowering.exact if plan.lowering else plan.dense, limit)
        self.passed_shapes: set[tuple[Shape, ...]] = set()  # those that `concat_check` need not see again
        self.max_batch_rows = 1 if plan.unbatched else options.max_batch_rows
        self.block_rows = min(self.max_batch_rows, _BLOCK_ROWS)  # a catalogue is ranked in blocks of this many
        self.item_store: ItemStore | None = None
        if plan.items and options.backend != "tensorrt" and options.item_store_bytes >= plan.items.entry_bytes:
            from session_group.features import item_store  # other models do not load its kernels

            self.item_store = item_store.ItemStore(plan.items, options.item_store_bytes, self.block_rows)
        live = _Binder(plan, rules.kinds, options.max_request_rows)
        self.padder = LengthPadder(plan, rules, options) if options.pad_inputs else None
        self.bind: Callable[[Request], None] = partial(_bind_padded, live, self.padder) if self.padder else live.bind
        self.inputs = live.given.inputs
        self.check_layout = live.given.check_layout
        # For the group's own samples and for pieces of requests, by whether row numbers stand in for keys.
        self._binders = {False: _Binder(plan, rules.kinds), True: _Binder(plan, dict.fromkeys(rules.kinds, "int64"))}

    @cached_property
    def concat_check(self) -> CpuGraph | None:
        """Opened when it is first needed, since most servers never get a request that needs it."""
        return CpuGraph(check.model, max_bytes=self.max_batch_bytes) if (check := self.plan.concat_check) else None

    def request(self, arrays: Mapping[str, Array], keys: KeyMode = "strict") -> Request:
        """A bound request that nobody waits for. Its lengths are not padded."""
        request = _unheeded(arrays)
        self._binders[keys == "rows"].bind(request)
        return request

    def piece(self, request: Request, start: int, stop: int, keys: KeyMode) -> Request:
        """Some of a bound request's rows."""
        arrays = self.arrays(request, keys)
        piece = self.variant(request, {name: one if len(one) == 1 else one[start:stop] for name, one in arrays.items()})
        if self.padder and request.binding.padded:
            self.padder.pad(piece, keys)
        piece.item_rows = None if request.item_rows is None else request.item_rows[start:stop]
        return piece

    def arrays(self, request: Request, keys: KeyMode) -> dict[str, Array]:
        """A bound request's row inputs, unpadded."""
        signature = self._binders[keys == "rows"].rows
        request.arrays = request.arrays or signature.arrays(request.layout_key, request.data)
        return request.arrays  # type: ignore[no-any-return]

    def variant(self, request: Request, arrays: Mapping[str, Array]) -> Request:
        """A bound request whose row inputs are made from another's."""
        variant = _unheeded(arrays)
        self._binders[True].rows.bind(variant)  # its string keys are codes by now
        variant.context, variant.deadline = request, request.deadline  # that request owns the ids of the bags
        return variant


def _bind_padded(binder: "_Binder", padder: LengthPadder, request: Request) -> None:
    binder.bind(request)
    padder.pad(request)


def _unheeded(arrays: Mapping[str, Array]) -> Request:
    layout, data = pack(arrays)
    return Request(layout.key, data, lambda _: None)


class _Binder:
    """Most requests are bound as they are. Bags and columns first become inputs with one row for each candidate."""

    def __init__(self, plan: Plan, keyed: Mapping[str, str], max_rows: int = MAX_ELEMENTS) -> None:
        self._plan = plan
        self.given = self.rows = Signature(
            plan.row_inputs,
            keyed,
            batchable=plan.unbatched is None,
            max_rows=max_rows,
            unread=plan.unread_inputs(),
            aligned=plan.aligned,
            lengths=plan.lengths,
            non_empty=plan.non_empty,
        )
        self.bind = self.rows.bind
        if plan.bags or plan.columns:
            self.given, self.bind = Signature(plan.inputs, keyed, batchable=False), self._bind_adapted
            self.rows.aliases = {bag.name: bag.offsets for bag in plan.bags} | {c.name: c.source for c in plan.columns}

    def _bind_adapted(self, request: Request) -> None:
        arrays = self.given.arrays(request.layout_key, request.data)
        owned: list[Array] = []
        arrays.update([(bag.name, _describe(bag, arrays, owned)) for bag in self._plan.bags])
        arrays.update([(piece.name, arrays[piece.source][:, piece.start : piece.stop]) for piece in self._plan.columns])
        request.arrays = {port.name: arrays[port.name] for port in self._plan.row_inputs}
        self.rows.bind_arrays(request, request.arrays)
        request.owned = owned


def _describe(bag: Bag, arrays: Mapping[str, Array], owned: list[Array]) -> Array:
    ids, offsets = np.require(arrays[bag.ids], np.int64, ["C", "A"]), np.array(arrays[bag.offsets], np.int64)
    scales = arrays[bag.scales] if bag.scales else None
    if scales is not None and scales.shape != ids.shape:
        raise InvalidRequestError(f"input {quote(bag.scales or '')} needs one value for each id of {quote(bag.ids)}")
    if bag.ends_with_ids and offsets[-1:].tolist() != [len(ids)]:
        raise InvalidRequestError(f"input {quote(bag.offsets)} must end with the number of ids, which is {len(ids)}")
    owned.extend((ids,) if scales is None else (ids, scales))
    bags = np.empty((max(0, len(offsets) - bag.last_offset), 3), np.int64)
    if (bad := pooling.describe_bags(ids, 0 if scales is None else scales.ctypes.data, offsets, bags)) >= 0:
        raise InvalidRequestError(
            f"input {quote(bag.offsets)}: offset {offsets[bad]} at position {bad} is out of order or outside the "
            f"{len(ids)} ids of {quote(bag.ids)}"
        )
    return bags
