"""A plan: how to run one export. The loader makes it; it holds no weight, so any version of the export can use it.

A batch goes: inputs, then pooled lookups, the index graph (id arithmetic), the other lookups and the dense graph.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from session_group.derived_weights import Derived
from session_group.tensors import Array, Layout, Shape, pack, unpack

# What a value's first axis counts: a batch's candidate rows, its users, or neither.
Side: TypeAlias = Literal["rows", "users"] | None
Emptying: TypeAlias = Literal["empty inputs", "shapes", "values"]
Precision: TypeAlias = Literal["fp32", "fp16", "bf16", "int8"]
TablePrecision: TypeAlias = Literal["fp32", "fp16", "int8"]

OWNER = "freshrank/owner"  # for each row, the number of its user
CLIPPED = "freshrank/clipped"  # for each row, how many values were beyond the range of a calibrated INT8 layer
USER_PREFIX = "freshrank/user/"  # before the name of an input or value that has one row for each user
CHECKED_PREFIX = "freshrank/checked/"  # before the name of a value that is another, once its shape has been checked


class Port(Struct, frozen=True):
    name: str
    datatype: str
    shape: Shape | None  # -1 for a free size; None if even the rank is free


class Axis(NamedTuple):
    input: str
    number: int


class Length(Struct, frozen=True):
    """An axis that is declared free, though the model runs only if it has a certain size, or that of another."""

    axis: Axis
    equals: Axis | int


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


class Bag(Struct, frozen=True):
    """A pooled lookup: each row reduces the table's rows for one run of a flat list of ids."""

    name: str  # the input that it becomes
    table: str
    width: int
    mode: Literal["sum", "mean", "max"]
    ids: str
    offsets: str
    scales: str | None = None  # an input with a factor for each id
    last_offset: bool = False  # the offsets end with the end of the last bag
    ends_with_ids: bool = False  # and the export relies on that being the number of ids
    padding: tuple[int, ...] = ()  # ids that are skipped
    empty: float = 0.0  # what the export gives for an empty bag


class Columns(Struct, frozen=True):
    """Some columns of a packed input, as an input of their own."""

    name: str
    source: str
    start: int
    stop: int


class IdStep(Struct, frozen=True):
    """One pass of id arithmetic, which gives `count` ids for each row or user."""

    operation: str
    target: str
    left: str
    right: str = ""
    width: int = 1  # of a row of `left`, where rows are copied or columns are taken from them
    start: int = 0
    count: int = 1


class IdSteps(Struct, frozen=True):
    """An index graph in the form that the engine's own kernel runs."""

    steps: tuple[IdStep, ...]
    constants: dict[str, tuple[int, ...]]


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


class Brief(Struct, frozen=True, kw_only=True):
    """All that a plan depends on, besides the export and the libraries."""

    shared_inputs: tuple[str, ...] | None = None  # patterns; None takes them from the shapes of the examples
    keyed_inputs: tuple[str, ...] = ()
    initializer_inputs: tuple[Port, ...] = ()  # initializers that are to be inputs instead
    item_key: str = ""  # of the feature set that holds the items, if there is one
    item_inputs: tuple[str, ...] = ()  # that key, and the inputs that are filled by it
    examples: tuple[Packed, ...] = ()  # the user's requests, with row numbers for keyed inputs
    example_keys: tuple[Packed, ...] = ()  # for each example, the codes of the keys behind those row numbers
    labels: tuple[Packed, ...] = ()  # for each example or for none, one array
    batching: bool = True
    generate: bool = True  # whether to try generated requests too
    precision: Precision = "fp32"
    table_precision: TablePrecision = "fp32"
    max_score_error: float = 0.01
    min_auc_share: float = 0.999
    tensorrt_rows: int | None = None  # to plan for TensorRT, the most rows in a batch

    @property
    def on_gpu(self) -> bool:
        """Whether the plan could serve nowhere else."""
        return bool(self.tensorrt_rows) or self.precision in ("fp16", "bf16")

    @property
    def calibrated(self) -> bool:
        """Whether INT8 layers get one scale for their input, from the examples, and not one for each row."""
        return bool(self.tensorrt_rows) and self.precision == "int8"


class DenseGraph(Struct, frozen=True):
    model: bytes  # with its weights as inputs
    weights: tuple[str, ...]


class Span(NamedTuple):
    least: Shape
    usual: Shape
    most: Shape


class Engine(Struct, frozen=True):
    """The dense graph as TensorRT gets it, with `engine_name` applied to its names."""

    model: bytes
    inputs: dict[str, Span]  # by their names in the dense graph; weights are not among them
    inner: dict[str, Span]  # the other values that would need a profile as a partition's input
    excluded: dict[str, str]  # why an operator type must stay out


def engine_name(name: str) -> str:
    """The provider splits its profile options at colons and commas."""
    return name.replace("%", "%25").replace(":", "%3A").replace(",", "%2C")


class Operand(Struct, frozen=True):
    """A value with a step's own rows, one whose rows are gathered by `owner`, or a weight that all rows share."""

    name: str
    kind: Literal["rows", "gathered", "weight"]


class Int8Layer(Struct, frozen=True):
    """The names of a layer's weights in INT8."""

    switch: str  # whether they are used
    values: str
    scales: str
    zero_point: int  # the byte that stands for 0 in its input


class Layer(Struct, frozen=True):
    matrix: str
    transposed: bool
    inputs: int
    int8: Int8Layer | None


class Step(Struct, frozen=True):
    """One operation of the dense kernel, which makes `width` floats for each row.

    A product's operands are data, bias, addend, factor and residual, and it computes
    `(data · matrix + bias + addend) * factor + residual` from those that it has.
    """

    operation: str
    target: str
    width: int
    operands: tuple[Operand | None, ...]
    widths: tuple[int, ...] = ()  # of a concatenation's operands
    layer: Layer | None = None
    relu: bool = False  # whether a product ends with one


class Chain(Struct, frozen=True):
    """Steps on the same rows, with the widths of the values that they take and give."""

    steps: tuple[Step, ...]
    inputs: dict[str, int]
    gathered: dict[str, int]
    outputs: dict[str, int]


class Stage(Struct, frozen=True):
    """Either chains, for one call of the dense kernel, or a graph for ONNX Runtime with the names of its weights."""

    chains: tuple[Chain, ...] = ()
    model: bytes = b""
    weights: tuple[str, ...] = ()


class Fusion(Struct, frozen=True):
    """A dense graph, cut into stages."""

    stages: tuple[Stage, ...]
    outputs: tuple[str, ...]
    constants: Packed  # that the chains read as they do weights
    parameters: DenseGraph | None  # computes, from the weights, more values that they read so
    nodes: tuple[str, ...]  # that became chains, by their outputs


class Part(Struct, frozen=True):
    """A dense graph, or a part of one, in the forms that the CPU backend runs."""

    dense: DenseGraph
    supplied: bytes  # the same graph, with its weights as external initializers
    inputs: tuple[str, ...]  # besides the weights
    fusion: Fusion | None


class ItemSide(Struct, frozen=True, kw_only=True):
    """The dense graph, cut at the last values that depend on an item alone. Those are kept for each item."""

    key: str
    inputs: tuple[str, ...]  # the model's, that the kept values are computed from
    kept: dict[str, Shape]  # one row of each, in FP32
    multiplies: int  # in matrix products, for each item that is computed
    item: Part  # gives the kept values
    rest: Part
    one_user: Part | None  # the rest for a batch of one user, where that is cheaper and reads no input of the item
    one_user_row_bytes: int  # of the largest value that it computes

    @property
    def entry_bytes(self) -> int:
        """What an item takes in the store: its values, a tag of 8 bytes and a state of 1."""
        return sum(4 * math.prod(shape) for shape in self.kept.values()) + 9


class Case(Struct, frozen=True):
    """Requests that judge accuracy, as the inputs of one batch."""

    values: Packed
    labels: Packed | None = None


class GateSpec(Struct, frozen=True, kw_only=True):
    """What the accuracy gate scores, what it may choose from, and its limits."""

    cases: tuple[Case, ...]
    requests: int  # that the cases were made from
    by_row: bool  # whether some rows of a case can be scored without the others
    keyed: dict[str, str]  # the values of a case that are places among a keyed input's `keys`, and that input
    keys: Packed  # by keyed input, in order
    key_rows: Packed  # the row of each, in the version that was planned
    resampled_at: dict[str, int]  # the number of rows from which a table would get other generated requests
    layers: tuple[str, ...]  # by the names of their switches
    fallbacks: dict[str, str]  # of those, the FP16 switch that is tried when a layer's INT8 one fails
    tables: tuple[str, ...]
    oversized: dict[str, tuple[int, float]]  # for a table that stays FP32: a row with too large a value, and the limit
    table_precision: TablePrecision
    max_score_error: float
    min_auc_share: float


class Verdict(Struct, frozen=True):
    mean_error: float
    auc_share: float | None  # of FP32's AUC


class Headroom(Struct, frozen=True):
    """How many times their judged size some inputs may be before a layer nears the end of FP16's range."""

    inputs: tuple[str, ...]
    layer_values: DenseGraph  # gives what those layers read and write
    factor: float


class Calibration(Struct, frozen=True):
    """How to find the scales of the INT8 layers' inputs, for any version."""

    layer_inputs: DenseGraph  # in FP32
    scales: dict[str, int]  # by a scale's name among the weights, its output of that graph
    switches: dict[str, str]  # by the same name, its layer's


class Lowering(Struct, frozen=True, kw_only=True):
    """What runs below FP32, and what is needed to choose that again for later versions."""

    layers: dict[str, str]  # by the export's weight: its precision and, if that is not the one asked for, why
    fused_layers: tuple[str, ...]  # those that the dense kernel runs
    tables: dict[str, TablePrecision]
    verdict: Verdict
    gate: GateSpec
    weights: dict[str, Derived]  # of `emulated`, with the switches that say which layers are in low precision
    switchable: bool  # whether the served graph has the switches too
    exact: DenseGraph  # in FP32
    emulated: DenseGraph  # rounds as the served graph does, and runs on a CPU
    fusion: Fusion | None  # the served graph, for a processor that can run the dense kernel
    tolerance: float  # between the served graph and the emulated one
    input_limits: Packed  # by dense input, the magnitudes beyond which a row is answered by the exact graph
    counts_clipped: bool  # whether the served and emulated graphs have `CLIPPED` after the export's outputs
    headroom: Headroom | None
    calibration: Calibration | None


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
    inputs: tuple[Port, ...]  # the export's
    outputs: tuple[Port, ...]
    unbatched: str | None  # why requests cannot be batched, padded or split
    aligned: tuple[tuple[str, ...], ...] = ()  # if `unbatched`, groups of row inputs within which one row is broadcast
    lengths: tuple[Length, ...] = ()  # of the row inputs. Rewrites rely on them, so every request is checked
    non_empty: tuple[Axis, ...] = ()  # axes that the export refuses to have empty, though a rewrite would not
    min_rows: int  # some exports squeeze the batch axis away when it has one row

    bags: tuple[Bag, ...]
    columns: tuple[Columns, ...]
    row_inputs: tuple[Port, ...]  # `inputs`, with bags and columns in place of those that they are made from
    shared: tuple[str, ...]  # of the row inputs
    spreads_lists: bool = False  # the dense graph copies a user's looked-up lists to each candidate, as attention does
    widest_row_bytes: int = 0  # of the largest value that the model computes, for one candidate of the first sample

    index_graph: bytes | None
    index_inputs: tuple[str, ...]
    index_outputs: tuple[str, ...]
    id_steps: IdSteps | None = None  # in place of the index graph
    tables: tuple[str, ...]
    blocks: tuple[Block, ...]

    dense: DenseGraph
    dense_supplied: bytes  # the same graph, with its weights as external initializers
    dense_inputs: tuple[str, ...]  # besides the blocks' views and the weights
    concat_check: DenseGraph | None = None  # is run too for a request that may empty a value, and may refuse it
    emptied_by: Emptying = "empty inputs"
    weights: dict[str, Derived]  # of every dense graph here
    lowering: Lowering | None
    engine: Engine | None = None
    items: ItemSide | None = None
    why_no_items: str = ""  # though the model has a feature set of items

    baked: frozenset[str]  # initializers whose values are part of the graphs above
    fixed_sizes: dict[str, str]  # why an initializer cannot gain rows
    keyed_tables: dict[str, tuple[str, ...]]  # by keyed input
    samples: tuple[Sample, ...]

    sharing: Sharing
    fused: dict[str, int]  # how many of each pattern
    tables_left: dict[str, str]  # why a table is still in the dense graph
    position_tables: tuple[str, ...] = ()  # those of them that are read by position, not by the request's ids
    notes: tuple[str, ...]

    def dense_sources(self) -> set[str]:
        """The export's weights that the dense graphs need."""
        return {rule.source for rule in self.weights.values()}

    def unread_inputs(self) -> set[str]:
        """Of the row inputs. PyTorch's newer exporter keeps the arguments that a model ignores."""
        ids = (lookup.ids for block in self.blocks for lookup in block.lookups)
        read = (*self.dense_inputs, *self.index_inputs, *ids, *(bag.name for bag in self.bags))
        return {port.name for port in self.row_inputs} - {name.removeprefix(USER_PREFIX) for name in read}

    def shared_inputs(self) -> list[str]:
        """As callers know them: inputs, and columns of inputs."""
        bags = {bag.name: (bag.ids, bag.offsets, bag.scales) for bag in self.bags}
        return [given for name in self.shared for given in bags.get(name, [name]) if given]
