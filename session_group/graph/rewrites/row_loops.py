"""Gives work that ONNX Runtime would do row by row, at a fixed cost for each, the form of one operation on a matrix."""

import math

from onnx import NodeProto

from session_group.derived_weights import Transpose
from session_group.graph.editor import Editor, setting
from session_group.graph.facts import Facts
from session_group.graph.graph import Graph, attribute, operator


def join_row_loops(graph: Graph, facts: Facts) -> tuple[Graph, int]:
    """The same function of the same inputs, and how many nodes were replaced."""
    editor, count = Editor(graph, "rows"), 0
    for node in graph.nodes:
        if any(rewrite(editor, graph, facts, node) for rewrite in (_column_product, _sum_of_scalars, _weighted_sum)):
            count += 1
        else:
            editor.keep(node)
    return editor.finish(), count


def _column_product(editor: Editor, graph: Graph, facts: Facts, node: NodeProto) -> bool:
    """`W·x` with x as [rows, k, 1], as cross networks write it, is `x·Wᵀ` with x as [rows, k]."""
    if operator(node) != "MatMul" or node.input[0] in graph.sources:
        return False
    column, result = facts.get(node.input[1]), facts.get(node.output[0])
    if not (column and result and result.static and column.static) or len(result.shape) != 3:
        return False
    if column.shape[2:] != (1,) or column.side != result.side:
        return False
    inputs, outputs = column.shape[1], result.shape[1]
    if (weight := graph.weights.get(name := graph.origin(node.input[0]))) and len(weight.shape) == 2:
        matrix = editor.derive(name, weight.dtype, (inputs, outputs), Transpose())  # a layer, for the other rewrites
    else:
        matrix = editor.add("Transpose", editor.add("Reshape", name, editor.constant([outputs, inputs])))
    product = editor.add("MatMul", editor.add("Flatten", node.input[1], axis=1), matrix)
    editor.add("Reshape", product, editor.constant([0, outputs, 1]), output=node.output[0])
    return True


def _sum_of_scalars(editor: Editor, graph: Graph, facts: Facts, node: NodeProto) -> bool:
    """A sum over the fields of [rows, fields, 1], as in a factorisation machine's linear term."""
    data = facts.get(node.input[0]) if operator(node) in ("ReduceSum", "ReduceMean") else None
    if not (data and data.static and data.shape[2:] == (1,) and math.prod(data.shape)):
        return False
    if (axes := setting(graph, node, "axes", 1)) is None or axes.ravel().tolist() not in ([1], [-2]):
        return False
    total = editor.reduce(node.op_type, editor.add("Flatten", node.input[0], axis=1), 1, keep=True)
    shape = [0, 1, 1] if attribute(node, "keepdims", 1) else [0, 1]
    editor.add("Reshape", total, editor.constant(shape), output=node.output[0])
    return True


def _weighted_sum(editor: Editor, graph: Graph, facts: Facts, node: NodeProto) -> bool:
    """`(w[:, :, None] * k).sum(1)`, as attention pools a history, is `w[:, None] @ k`."""
    product = graph.producers.get(node.input[0]) if operator(node) == "ReduceSum" else None
    if product is None or operator(product) != "Mul" or len(graph.consumers[node.input[0]]) > 1:
        return False
    if (axes := setting(graph, node, "axes", 1)) is None or axes.ravel().tolist() not in ([1], [-2]):
        return False
    for column, items in (product.input, reversed(product.input)):
        maker, fact = graph.producers.get(column), facts.get(items)
        if not (maker and operator(maker) == "Unsqueeze" and fact and fact.side and column in facts):
            continue
        added = setting(graph, maker, "axes", 1)
        fits = len(fact.sizes) == 3 and facts[column].sizes == (*fact.sizes[:2], 1) and fact.sizes[1] != 1
        if not fits or fact.dtype != "float32" or added is None or added.ravel().tolist() not in ([-1], [2]):
            continue
        total = editor.add("MatMul", editor.add("Transpose", column, perm=[0, 2, 1]), items)
        editor.add("Identity" if attribute(node, "keepdims", 1) else "Flatten", total, output=node.output[0])
        return True
    return False
