"""A plan: how to run one export. The loader makes it; it holds no weight, so any version of the export can use it.

A batch goes: inputs, then the index graph (id arithmetic), then the lookups, then the dense graph.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from session_group.tensors import Array, Layout, Shape, pack, unpack

# What a value's first axis counts: a batch's candidate rows, its users, or neither.
Side: TypeAlias = Literal["rows", "users"] | None

OWNER = "freshrank/owner"  # for each row, the number of its user
USER_PREFIX = "freshrank/user/"  # before the name of an input or value that has one row for each user


class Port(Struct, frozen=True):
    name: str
    datatype: str
    shape: Shape | None  # -1 for a free size; None if even the rank is free


class Lookup(Struct, frozen=True):
    table: str
    ids: str  # an input, or an output of the index graph
    id_bytes: int
    per_row: int  # ids for each row of its block
    inputs: tuple[str, ...]  # the model's inputs that the ids depend on


class Block(Struct, frozen=True):
    """Lookups side by side in one buffer, which the dense graph may take under several shapes.

    A view's shape follows the first axis in a fused block. Otherwise the block is one lookup with one id a row, and
    the view's shape follows all axes of the ids.
    """

    name: str
    datatype: str
    lookups: tuple[Lookup, ...]
    widths: tuple[int, ...]  # the values in one row of each lookup's table
    fused: bool
    side: Side
    views: dict[str, Shape]


class Derived(Struct, frozen=True):
    """A weight that a rewrite made, as a function of an original one: some spans of one axis, joined."""

    source: str
    axis: int
    spans: tuple[tuple[int, int], ...]

    def compute(self, source: Array) -> Array:
        lead = (slice(None),) * self.axis
        return np.concatenate([source[(*lead, slice(*span))] for span in self.spans], self.axis)


class Packed(Struct, frozen=True):
    """Named arrays, in a form that can be stored."""

    layout_key: bytes
    data: bytes

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> "Packed":
        layout, data = pack(arrays)
        return cls(layout.key, data)

    def arrays(self) -> dict[str, Array]:
        return unpack(Layout.from_key(self.layout_key), self.data)


class Brief(Struct, frozen=True):
    """All that a plan depends on, besides the export and the libraries."""

    shared_inputs: tuple[str, ...] | None = None  # patterns; None takes them from the shapes of the examples
    keyed_inputs: tuple[str, ...] = ()
    examples: tuple[Packed, ...] = ()  # the warm-up requests, with row numbers for keyed inputs
    batching: bool = True
    generate: bool = True  # whether to try generated requests too


class Sample(Struct, frozen=True):
    """A request, with row numbers for keyed inputs, and the original graph's answer."""

    inputs: Packed
    outputs: Packed


class Sharing(Struct, frozen=True):
    """What computing the user once saves, or why it is not done."""

    note: str = ""
    split_products: int = 0
    user_nodes: int = 0
    multiplies_before: int = 0  # in matrix products, for each candidate
    multiplies_per_candidate: int = 0
    multiplies_per_user: int = 0


class Plan(Struct, frozen=True, kw_only=True):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    unbatched: str | None  # why requests cannot be batched, broadcast, padded or split
    min_rows: int  # some exports squeeze the batch axis away when it has one row
    shared: tuple[str, ...]

    index_graph: bytes | None
    index_inputs: tuple[str, ...]
    index_outputs: tuple[str, ...]
    tables: tuple[str, ...]
    blocks: tuple[Block, ...]

    dense_graph: bytes  # with its weights as inputs
    dense_graph_supplied: bytes  # with its weights as external initializers
    dense_inputs: tuple[str, ...]  # besides the blocks' views and the weights
    dense_weights: dict[str, Derived | None]  # None for an original weight, used as it is

    baked: frozenset[str]  # initializers whose values are part of the graphs above
    fixed_sizes: dict[str, str]  # why an initializer cannot gain rows
    keyed_tables: dict[str, tuple[str, ...]]  # by keyed input
    samples: tuple[Sample, ...]

    sharing: Sharing
    tables_left: dict[str, str]  # why a table is still in the dense graph
    notes: tuple[str, ...]

    def dense_sources(self) -> set[str]:
        return {derived.source if derived else name for name, derived in self.dense_weights.items()}
