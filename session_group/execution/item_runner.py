"""Runs a batch with the item store: the item's side only for the items that the store lacks, and then the rest."""

import math
import time
from collections.abc import Collection, Sequence

import numpy as np

from session_group.backends.interface import Feeds, PartExecutor
from session_group.execution.ids import KeyMode
from session_group.execution.inputs import Feeder, address_of
from session_group.features.item_store import ItemStore, take_rows
from session_group.plan import Block, ItemSide, Plan
from session_group.request import Request
from session_group.tables.gather import ADDRESS
from session_group.tables.reader import Buffer
from session_group.tables.store import View
from session_group.tables.version import Version
from session_group.tensors import Array

_NOWHERE = np.empty(0, np.int64)
_LEAST_ROWS = 2  # ONNX Runtime rounds a product of one row otherwise than one of many


class ItemRunner:
    """Owns buffers, so it belongs to one thread."""

    def __init__(self, plan: Plan, side: ItemSide, store: ItemStore, feeder: Feeder, executor: PartExecutor) -> None:
        self.store, self.executor, self._feeder, self._side = store, executor, feeder, side
        self._least_rows, self._dense_inputs = max(_LEAST_ROWS, plan.min_rows), plan.dense_inputs
        blocks = _blocks_for(plan, side.item.inputs)
        self._item_lookups = feeder.lookups(blocks)
        self._rest_lookups = feeder.lookups(_blocks_for(plan, side.rest.inputs))
        self._given = [name for name in side.item.inputs if name in plan.dense_inputs]
        # Other ids reach the lookup kernel by address.
        shaped = dict.fromkeys([*self._given, *(block.lookups[0].ids for block in blocks if not block.fused)])
        self._shaped = [(name, feeder.source_numbers[name]) for name in shaped]
        read = {*shaped, *(lookup.ids for block in blocks for lookup in block.lookups)}
        self._read = np.array(sorted(feeder.source_numbers[name] for name in read), np.int64)
        self._missed_sources, self._missed_inputs = np.zeros_like(feeder.sources), Buffer()
        self._room = 0
        self.looked_up_at = 0.0  # when the last batch had its rows and its stored items
        self.tags = _NOWHERE  # of the last batch's rows
        self.arrays: dict[str, Array] = {}  # what the rest of the graph was fed then

    def run(
        self, batch: Sequence[Request], rows: int, version: Version, view: View, keys: KeyMode
    ) -> tuple[Feeds, list[Array]]:
        """The outputs, and feeds that have at least the request's own numbers."""
        feeder, store = self._feeder, self.store
        values, users = feeder.stage(batch, rows, view, keys)
        arrays = {name: values[name] for name in self._dense_inputs}
        self._rest_lookups.read(view, feeder.sources, values, arrays)
        if rows > self._room:
            self._grow(rows)
        items = batch[0].item_rows if len(batch) == 1 else np.concatenate([_item_rows(request) for request in batch])
        seed = hash((version.item_stamp, *[values[name].shape[1:] for name, _ in self._shaped]))
        tags = self.tags = self._tags[:rows]
        misses = store.fetch(items, seed, feeder.sources, self._read, tags, self._missed, self._addresses)
        self.looked_up_at = time.monotonic()
        if misses:
            computed = self._compute(values, rows, self._missed[:misses], version, view)
            whole = misses == rows >= self._least_rows
            addresses = np.array([address_of(array) for array in computed], np.int64)
            store.keep(items, tags, self._missed[:misses], addresses, _NOWHERE if whole else self._addresses)
        arrays.update(
            zip(self._side.kept, computed if misses and whole else [out[:rows] for out in self._out], strict=True)
        )
        self.arrays = {name: arrays[name] for name in self.executor.rest_feeds}
        return Feeds(arrays, rows, users), self.executor.rest.run(version, Feeds(self.arrays, rows, users))

    def _compute(self, values: dict[str, Array], rows: int, missed: Array, version: Version, view: View) -> list[Array]:
        sources, count = self._feeder.sources, max(len(missed), self._least_rows)
        if not len(missed) == rows == count:
            buffer, whole, sources = self._missed_inputs, sources, self._missed_sources
            while (size := take_rows(whole, self._read, rows, missed, count, buffer.bytes, sources)) > len(
                buffer.bytes
            ):
                buffer.ensure(size)
            values = {
                name: np.ndarray(
                    (count, *values[name].shape[1:]),
                    values[name].dtype,
                    buffer.bytes,
                    sources.item(source, ADDRESS) - buffer.address,
                )
                for name, source in self._shaped
            }
        arrays = {name: values[name] for name in self._given}
        self._item_lookups.read(view, sources, values, arrays)
        feeds = Feeds({name: arrays[name] for name in self.executor.item_feeds}, count, 1)
        return self.executor.item.run(version, feeds)

    def _grow(self, rows: int) -> None:
        self._room = room = 1 << math.ceil(math.log2(rows))
        self._tags, self._missed = np.empty((2, room), np.int64)
        self._out = [np.empty((room, *shape), np.float32) for shape in self._side.kept.values()]
        self._addresses = np.array([array.ctypes.data for array in self._out], np.int64)


def _blocks_for(plan: Plan, inputs: Collection[str]) -> list[Block]:
    return [block for block in plan.blocks if not block.views.keys().isdisjoint(inputs)]


def _item_rows(request: Request) -> Array:
    return np.full(request.binding.rows, -1) if request.item_rows is None else request.item_rows
