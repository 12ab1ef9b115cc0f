"""Turns `MatMul(x, Transpose(weight))` into a product with a derived weight.

Exporters fold that Transpose unless told to leave weights as they are, as `TorchPublisher` does. The other rewrites
recognise a layer only when it reads its weight directly.
"""

from onnx import NodeProto

from session_group.derived_weights import Transpose
from session_group.graph.editor import Editor
from session_group.graph.graph import Graph, attribute, operator


def fold_weight_transposes(graph: Graph) -> Graph:
    """The same graph if it has none."""
    editor, folded = Editor(graph, "transposed"), dict[str, str]()
    for node in graph.nodes:
        weight = _transposed_weight(graph, node.input[1]) if operator(node) in ("MatMul", "Gemm") else None
        if weight is None:
            editor.keep(node)
            continue
        if weight not in folded:
            dtype, shape = graph.weights[weight]
            folded[weight] = editor.derive(weight, dtype, shape[::-1], Transpose())
        editor.keep(layer := NodeProto.FromString(node.SerializeToString()))
        layer.input[1] = folded[weight]
    return editor.finish() if folded else graph


def _transposed_weight(graph: Graph, name: str) -> str | None:
    node = graph.producers.get(graph.origin(name))
    if node is None or operator(node) != "Transpose" or attribute(node, "perm", [1, 0]) != [1, 0]:
        return None
    weight = graph.origin(node.input[0])
    return weight if weight in graph.weights and len(graph.weights[weight].shape) == 2 else None
