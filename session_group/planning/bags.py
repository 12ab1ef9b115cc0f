"""Finds EmbeddingBag in an export, and replaces it.

Exporters spell it differently from release to release, always round a Loop. So a Loop's result is not matched by
its nodes: it is run on bags of every size, and replaced if it behaves as a sum, mean or maximum of a table's rows.
The table is a stand-in with random rows: the real one's may be zeros today, which would hide a mean or a padding id.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np
from msgspec import structs
from onnx import NodeProto, ValueInfoProto, numpy_helper

from session_group.accuracy.compare import disagreement
from session_group.errors import InvalidRequestError
from session_group.graph.editor import Editor
from session_group.graph.graph import Graph, all_nodes, attribute, operator, subgraphs, value_info
from session_group.graph.ports import axis_names, port
from session_group.plan import Bag
from session_group.planning.evaluate import Trial, Weights
from session_group.planning.samples import Arrays, Generator, Source
from session_group.tensors import DTYPES, Array, Shape

_LENGTHS = (3, 0, 1, 40, 2, 0, 7, 5)
_MODES = ("sum", "mean", "max")
_MAP_NORESERVE = 0x4000  # `mmap` names it from Python 3.13
# Anything else, such as a clamp or a renormalisation, might show only on values that were not tried.
_PLUMBING = frozenset(
    "Add And Cast Concat ConcatFromSequence Constant ConstantOfShape Div Equal Expand Flatten Gather Greater Identity "  # noqa: SIM905
    "If Less Loop Mul Not Range ReduceMax ReduceMean ReduceSum Reshape SequenceEmpty SequenceInsert Shape Size Slice "
    "Squeeze Sub Unsqueeze CastLike Compress GatherND NonZero Transpose Where Or LessOrEqual GreaterOrEqual "
    "ReduceProd".split()
)


@dataclass(frozen=True)
class Pooled:
    graph: Graph
    bags: tuple[Bag, ...]  # with offsets: each is now an input of the graph
    rectangular: int  # without offsets: each is now a Gather and a reduction
    relied_on: frozenset[str]


def pool(bag: Bag, table: Array, arrays: Mapping[str, Array]) -> Array:
    """What the pooling kernel does, in plain NumPy."""
    ids, bounds = arrays[bag.ids], arrays[bag.offsets].tolist() + ([] if bag.last_offset else [len(arrays[bag.ids])])
    rows = table[ids] * (arrays[bag.scales][:, None] if bag.scales else 1)
    pooled = np.full((len(bounds) - 1, bag.width), bag.empty, np.float32)
    for row, span in enumerate(map(slice, bounds, bounds[1:])):
        if len(taken := rows[span][ids[span] != bag.padding]):
            pooled[row] = getattr(np, bag.mode)(taken, axis=0)
    return pooled


def pool_bags(graph: Graph, weights: Weights) -> Pooled:
    editor, inputs = Editor(graph, "bags"), dict(graph.inputs)
    bags, rectangular, relied_on = list[Bag](), 0, set[str]()
    for node in graph.nodes:
        name = node.output[0]
        region = _Region.of(graph, weights, node)
        if region and (bag := region.as_bag(f"freshrank/bag/{len(bags)}")):
            bags.append(bag)
            inputs[bag.name] = value_info(
                bag.name, np.dtype(np.float32), [axis_names(inputs[bag.offsets])[0], bag.width]
            )
            editor.add("Identity", bag.name, output=name)
        elif region and (found := region.as_reduction()):
            editor.reduce(found[1], editor.add("Gather", region.table, found[0]), 1, keep=False, output=name)
            rectangular += 1
        else:
            editor.keep(node)
            continue
        relied_on.update(set(region.graph.weights) - {region.table})
    rewritten = editor.finish(inputs=inputs)
    used = rewritten.upstream(rewritten.outputs)
    gone = {name for bag in bags for name in (bag.ids, bag.offsets, bag.scales)} - used
    inputs = {name: value for name, value in inputs.items() if name not in gone}
    return Pooled(replace(rewritten, inputs=inputs), tuple(bags), rectangular, frozenset(relied_on))


@dataclass(frozen=True)
class _Region:
    """All that one Loop's result is computed from."""

    graph: Graph
    weights: Weights
    output: str
    table: str

    @classmethod
    def of(cls, graph: Graph, weights: Weights, node: NodeProto) -> "_Region | None":
        loop = graph.producers.get(node.input[0]) if operator(node) == "ConcatFromSequence" else node
        if loop is None or operator(loop) != "Loop" or len(node.output) != 1:
            return None
        part = replace(graph, outputs={node.output[0]: ValueInfoProto(name=node.output[0])}).with_used_inputs()
        tables = [name for name, kind in part.weights.items() if len(kind.shape) == 2 and kind.dtype == np.float32]
        if len(tables) != 1:
            return None
        return cls(
            part, weights.with_stand_in(tables[0], _blank(part.weights[tables[0]].shape)), node.output[0], *tables
        )

    def as_bag(self, name: str) -> Bag | None:
        ports = [port(value, "input") for value in self.graph.inputs.values()]
        whole = [p.name for p in ports if p.datatype in ("INT32", "INT64")]
        scales = [p.name for p in ports if p.datatype == "FP32"]
        flat = all(p.shape == (-1,) for p in ports) and len(whole) == 2 and len(whole) + len(scales[:1]) == len(ports)
        if not flat or not self._is_plumbing(self.graph.nodes):
            return None
        table, trial = self.weights.original(self.table), Trial(self.graph, self.weights)
        special = self._mentioned_ids(len(table))
        random, dtypes = np.random.default_rng(0), {p.name: DTYPES[p.datatype] for p in ports}
        # Each id that the graph mentions is tried alone and in company, since it may be padding.
        lengths = [*_LENGTHS, *[1, 3] * len(special)]
        ids = random.integers(len(table), size=sum(lengths))
        ids[sum(_LENGTHS) :].reshape(-1, 4)[:, [0, 2]] = np.array(special)[:, None]
        _fill(table, ids)
        for (ids_name, offsets_name), last_offset in product(permutations(whole), (False, True)):
            arrays = {ids_name: ids, offsets_name: np.cumsum([0, *lengths])[: len(lengths) + last_offset]}
            arrays |= {scale: random.uniform(0.5, 2, len(ids)) for scale in scales}
            arrays = {key: array.astype(dtypes[key]) for key, array in arrays.items()}
            if (got := _run(trial, arrays, self.output)) is None or got.shape != (len(lengths), table.shape[1]):
                continue
            bag = Bag(
                name, self.table, table.shape[1], "sum", ids_name, offsets_name, next(iter(scales), None), last_offset
            )
            for padding, mode in product((None, *special), _MODES):
                bag = structs.replace(bag, mode=mode, padding=padding, empty=float(got[_LENGTHS.index(0), 0]))
                if not disagreement({name: pool(bag, table, arrays)}, {name: got}, 1e-6):
                    return bag
        return None

    def as_reduction(self) -> tuple[str, str] | None:
        """(ids, operator) if the result reduces each row of some matrix of ids."""
        ports = [port(value, "input") for value in self.graph.inputs.values()]
        if not self._is_plumbing([self.graph.producers[self.output]]) or any(p.shape == (-1,) for p in ports):
            return None
        table, trial = self.weights.original(self.table), Trial.of_every_value(self.graph, self.weights)
        generator = Generator(self.graph, ports)
        generator.id_counts = dict.fromkeys(self.graph.inputs, len(table))
        runs = list(_varied_runs(trial, table, next(generator.sources())[0], self._mentioned_ids(len(table))))
        for name in reversed(runs[0] if runs else {}):
            ids, later = runs[0][name], self.graph.upstream([self.output]) - self.graph.upstream([name])
            rest = [node for node in self.graph.nodes if node.output[0] in later]
            if ids.ndim != 2 or ids.dtype.kind != "i" or ids.shape[1] < 2 or not self._is_plumbing(rest):
                continue
            for mode in _MODES:
                if all(self._reduces(table, run[name], mode, run.get(self.output)) for run in runs):
                    return name, f"Reduce{mode.title()}"
        return None

    @staticmethod
    def _reduces(table: Array, ids: Array, mode: str, got: Array | None) -> bool:
        if got is None or not ((ids >= -len(table)) & (ids < len(table))).all():
            return False
        return not disagreement({"": getattr(np, mode)(table[ids], axis=1)}, {"": got}, 1e-6)

    @staticmethod
    def _is_plumbing(nodes: Iterable[NodeProto]) -> bool:
        return all(operator(node) in _PLUMBING for node in all_nodes(nodes))

    def _mentioned_ids(self, size: int) -> list[int]:
        values = list(self.graph.constants.values())
        for node in all_nodes(self.graph.nodes):
            values += [numpy_helper.to_array(tensor) for body in subgraphs(node) for tensor in body.initializer]
            if operator(node) == "Constant":
                tensor = attribute(node, "value")
                values.append(
                    np.array(attribute(node, node.attribute[0].name))
                    if tensor is None
                    else numpy_helper.to_array(tensor)
                )
        found = {int(value.flat[0]) for value in values if value.size == 1 and value.dtype.kind == "i"}
        return sorted({0, size - 1} | {number for number in found if -size <= number < size})


def _run(trial: Trial, arrays: Arrays, output: str) -> Array | None:
    try:
        return trial.values(arrays).get(output)
    except InvalidRequestError:
        return None


def _blank(shape: Shape) -> Array:
    """A table of zeros that takes memory only where it is written, however large it is."""
    memory = mmap.mmap(-1, 4 * shape[0] * shape[1], mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(OSError):  # the kernel has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, np.float32, memory)


def _fill(table: Array, ids: Array) -> None:
    """Gives these rows random values, the same each time."""
    for row in np.unique(ids[(ids >= -len(table)) & (ids < len(table))] % len(table)).tolist():
        table[row] = np.random.default_rng(row).uniform(-1, 1, table.shape[1])


def _varied_runs(trial: Trial, table: Array, source: Source, special: list[int]) -> Iterator[Arrays]:
    """Every value, for random rows and for rows that hold each of the special ids."""
    plain, marked = source(5), source(len(special))
    for array in marked.values():
        array.reshape(len(special), -1)[:, ::2] = np.array(special)[:, None]
    with suppress(InvalidRequestError):
        for arrays in (plain, marked):
            for value in trial.values(arrays).values():  # which of them are the ids is not yet known
                if value.dtype.kind == "i":
                    _fill(table, value.astype(np.int64))
            yield trial.values(arrays)
