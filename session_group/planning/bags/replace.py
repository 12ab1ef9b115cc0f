"""Replaces each Loop that is shown, by its nodes, to be an EmbeddingBag.

One with offsets becomes an input, which the pooling kernel fills. One over a matrix of ids becomes a lookup and a
reduction, which later rewrites lift like any other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from onnx import TensorProto, helper

from session_group.graph.editor import Editor
from session_group.graph.graph import Graph, operator, value_info
from session_group.graph.ports import axis_names, port
from session_group.plan import Axis, Bag
from session_group.planning.bags.reading import Scope, with_types
from session_group.planning.bags.recognise import Pooling, recognise
from session_group.planning.bags.terms import as_product
from session_group.planning.evaluate import Weights
from session_group.tensors import Array


@dataclass(frozen=True)
class Pooled:
    graph: Graph
    bags: tuple[Bag, ...] = ()  # with offsets: each is now an input of the graph
    rectangular: int = 0  # without offsets: each is now a Gather and a reduction
    relied_on: frozenset[str] = frozenset()  # weights whose values were taken as constants
    non_empty: tuple[Axis, ...] = ()  # the export refuses bags of length 0, which a reduction would take


def pool(bag: Bag, table: Array, arrays: Mapping[str, Array]) -> Array:
    """What the pooling kernel does, in plain NumPy."""
    ids, bounds = arrays[bag.ids], arrays[bag.offsets].tolist() + ([] if bag.last_offset else [len(arrays[bag.ids])])
    rows, kept = table[ids] * (arrays[bag.scales][:, None] if bag.scales else 1), ~np.isin(ids, bag.padding)
    pooled = np.full((len(bounds) - 1, bag.width), bag.empty, np.float32)
    for row, span in enumerate(map(slice, bounds, bounds[1:])):
        if len(taken := rows[span][kept[span]]):
            pooled[row] = getattr(np, bag.mode)(taken, axis=0)
    return pooled


def pool_bags(graph: Graph, weights: Weights) -> Pooled:
    if not any(operator(node) == "Loop" for node in graph.nodes):
        return Pooled(graph)
    editor, inputs, typed = Editor(graph, "bags"), dict(graph.inputs), with_types(graph)
    bags, rectangular, relied_on, non_empty = list[Bag](), 0, set[str](), set[Axis]()
    for node in graph.nodes:
        name, read, found = node.output[0], set[str](), None
        if operator(node) in ("Loop", "ConcatFromSequence") and len(node.output) == 1:
            scope = Scope(typed, partial(_one_row_weight, graph, weights, read))
            found = recognise(scope, name)
        elif operator(node) == "CastLike" and (like := graph.weights.get(node.input[1])):  # it would keep the table in
            editor.add("Cast", node.input[0], output=name, to=helper.np_dtype_to_tensor_dtype(like.dtype))
            continue
        if not found or found.table not in graph.weights or graph.weights[found.table].dtype != np.float32:
            editor.keep(node)
            continue
        if bag := _as_bag(graph, found, f"freshrank/bag/{len(bags)}"):
            bags.append(bag)
            rows = axis_names(inputs[bag.offsets])[0]
            inputs[bag.name] = value_info(bag.name, np.dtype(np.float32), [rows, bag.width])
            editor.add("Identity", bag.name, output=name)
        elif matrix := _as_matrix(editor, scope, found):
            editor.add("Identity", _reduce_rows(editor, graph.opset, found, matrix), output=name)
            rectangular += 1
            non_empty.update(_length_axes(graph, scope, found.ids[1]))
        else:
            editor.keep(node)
            continue
        relied_on |= read
    rewritten = editor.finish(inputs=inputs)
    used = rewritten.upstream(rewritten.outputs)
    gone = {name for bag in bags for name in (bag.ids, bag.offsets, bag.scales)} - used
    inputs = {name: value for name, value in inputs.items() if name not in gone}
    rewritten = replace(rewritten, inputs=inputs)
    return Pooled(rewritten, tuple(bags), rectangular, frozenset(relied_on), tuple(sorted(non_empty)))


def _one_row_weight(graph: Graph, weights: Weights, read: set[str], name: str) -> Array | None:
    """Exporters store their own ones and zeros as weights. A delta that changes one that was read is planned afresh."""
    if name not in graph.weights or graph.weights[name].shape[:1] not in ((), (1,)):
        return None
    read.add(name)
    return weights.original(name)


def _as_bag(graph: Graph, found: Pooling, name: str) -> Bag | None:
    """If its ids, offsets and factors are the request's own vectors."""
    terms = [term for term in (found.ids, found.offsets, found.scales) if term]
    if any(term[0] != "value" or term[1] not in graph.inputs for term in terms):
        return None
    ids, offsets, *scales = ports = [port(graph.inputs[term[1]], "input") for term in terms]
    whole = {ids.datatype, offsets.datatype} <= {"INT32", "INT64"}
    if not whole or ids.name == offsets.name or any(one.shape != (-1,) for one in ports):
        return None
    return Bag(
        name=name,
        table=found.table,
        width=graph.weights[found.table].shape[1],
        mode=found.mode,
        ids=ids.name,
        offsets=offsets.name,
        scales=scales[0].name if scales else None,
        last_offset=found.last_offset,
        ends_with_ids=found.ends_with_ids,
        padding=found.padding,
        empty=found.empty,
    )


def _as_matrix(editor: Editor, scope: Scope, found: Pooling) -> str | None:
    """The ids with one bag in each row, if the offsets cut all of them into bags of one length."""
    match found.ids, found.offsets:
        case ("flat", ids), ("Range", 0, total, step) if not (found.last_offset or (found.padding and found.empty)):
            sizes = scope.sizes(ids)
            if as_product(total) != as_product(*sizes):
                return None
            if as_product(step) == as_product(sizes[-1]):
                return str(ids) if len(sizes) == 2 else editor.add("Flatten", ids, axis=len(sizes) - 1)
            if isinstance(step, int) and step > 0 and as_product(*sizes[1:])[0] % step == 0:
                return editor.add("Reshape", ids, editor.constant([-1, step]))
    return None


def _length_axes(graph: Graph, scope: Scope, ids: str) -> list[Axis]:
    """The free axes of inputs that are the last axis of these ids."""
    length = as_product(scope.sizes(ids)[-1])
    sizes = ((name, *pair) for name in graph.sources.get(ids, ()) for pair in enumerate(scope.sizes(name)))
    return [Axis(name, axis) for name, axis, size in sizes if not isinstance(size, int) and as_product(size) == length]


def _reduce_rows(editor: Editor, opset: int, found: Pooling, ids: str) -> str:
    add = editor.add

    def per_id(matrix: str) -> str:
        return add("Unsqueeze", matrix, editor.constant([2])) if opset >= 13 else add("Unsqueeze", matrix, axes=[2])

    def number(value: float) -> str:
        return editor.constant(value, np.float32)

    rows = add("Gather", found.table, ids)
    scales = add("Reshape", found.scales[1], add("Shape", ids)) if found.scales else None
    if not found.padding:
        rows = add("Mul", rows, per_id(scales)) if scales else rows
        return editor.reduce(f"Reduce{found.mode.title()}", rows, 1, keep=False)
    wide = add("Cast", ids, to=TensorProto.INT64)
    kept = add("Not", reduce(partial(add, "Or"), [add("Equal", wide, editor.constant(one)) for one in found.padding]))
    mask = add("Cast", kept, to=TensorProto.FLOAT)
    count = editor.reduce("ReduceSum", mask, 1, keep=True)
    if found.mode == "max":
        largest = editor.reduce("ReduceMax", add("Where", per_id(kept), rows, number(-np.inf)), 1, keep=False)
        return add("Where", add("Greater", count, number(0)), largest, number(0))
    factors = add("Where", kept, scales, number(0)) if scales else mask  # a skipped id's factor may be infinite
    total = editor.reduce("ReduceSum", add("Mul", rows, per_id(factors)), 1, keep=False)
    return add("Div", total, add("Max", count, number(1))) if found.mode == "mean" else total
