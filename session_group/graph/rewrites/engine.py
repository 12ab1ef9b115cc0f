"""Puts a dense graph in the form that ONNX Runtime's TensorRT provider needs, and says what must stay out of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import NodeProto, TensorProto, helper

from session_group.graph.graph import Graph, all_nodes, attribute, operator, reads, subgraphs
from session_group.graph.rewrites.ids_outside import SIZES
from session_group.plan import engine_name
from session_group.tensors import Shape

# The inputs whose values decide an operator's output shape. TensorRT calls them shape tensors.
_STEERING = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
_SHAPED_BY_VALUES = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


def simplified(graph: Graph) -> Graph:
    """Without Constant and inner Identity nodes, which would count towards a partition's size and do no work."""
    nodes, constants = list[NodeProto](), dict(graph.constants)
    for node in graph.nodes:
        value = attribute(node, "value") if operator(node) == "Constant" else None
        if value and value.data_type != TensorProto.BFLOAT16 and node.output[0] not in graph.outputs:
            constants[node.output[0]] = onnx.numpy_helper.to_array(value)
        else:
            nodes.append(NodeProto.FromString(node.SerializeToString()))
            nodes[-1].input[:] = map(graph.origin, node.input)
    return replace(graph, nodes=tuple(nodes), constants=constants).pruned()


def without_bf16(graph: Graph) -> Graph:
    """A graph with the same names and shapes that a CPU can run."""
    nodes = (
        helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT)
        if operator(node) == "Cast" and attribute(node, "to") == TensorProto.BFLOAT16
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def steering_values(graph: Graph) -> set[str]:
    """The values that shapes are computed from, as far back as the Shape nodes that they start at."""
    steering = set[str]()
    for node in reversed(graph.nodes):
        steering.update(_steering_inputs(node))
        if operator(node) not in SIZES and not steering.isdisjoint(node.output):
            steering.update(node.input)
    return steering & graph.producers.keys()


def unbounded_values(graph: Graph, tensors: Collection[str]) -> set[str]:
    """The values that no profile can describe: those that are not `tensors`, or whose shapes follow from data."""
    data, unbounded = {*graph.inputs, *graph.weights}, set[str]()
    for node in graph.nodes:
        outputs = list(filter(None, node.output))
        if operator(node) not in SIZES and not data.isdisjoint(reads(node)):
            data.update(outputs)
        steered = operator(node) in _SHAPED_BY_VALUES or not data.isdisjoint(_steering_inputs(node))
        if steered or not unbounded.isdisjoint(reads(node)) or any(subgraphs(node)):
            unbounded.update(outputs)
        unbounded.update(name for name in outputs if name not in tensors)
    return unbounded


def excluded_operators(graph: Graph, ids: set[str], unbounded: set[str]) -> dict[str, str]:
    """With the reasons. The provider can leave out only whole operator types."""
    excluded: dict[str, str] = {}
    for node in graph.nodes:
        if not ids.isdisjoint(reads(node)):
            excluded.setdefault(node.op_type, f"a {node.op_type} node reads ids")
        if not unbounded.isdisjoint((*reads(node), *node.output)):
            for inner in all_nodes([node]):
                excluded.setdefault(inner.op_type, f"a {inner.op_type} node has shapes that depend on the data")
    return excluded


def engine_model(graph: Graph, shapes: Mapping[str, Sequence[Shape]], types: Mapping[str, int]) -> bytes:
    """Every value is declared, since the provider refuses a partition whose input has no shape.

    `shapes` has a value's shape at each size that was tried. Axes that change together get one name.
    """
    model = onnx.ModelProto.FromString(graph.serialised(weights_as_inputs=True))
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {**types, **{v.name: v.type.tensor_type.elem_type for v in inferred if v.type.tensor_type.elem_type}}

    def declared(name: str) -> onnx.ValueInfoProto:
        sizes = zip(*shapes[name], strict=True)
        axes = [seen[0] if len(set(seen)) == 1 else "n" + "_".join(map(str, seen)) for seen in sizes]
        return helper.make_tensor_value_info(name, types[name], axes)

    for value in (*model.graph.input, *model.graph.output):
        if value.name in shapes:
            value.CopyFrom(declared(value.name))
    del model.graph.value_info[:]
    model.graph.value_info.extend(declared(n) for n in graph.producers if n in shapes and n not in graph.outputs)
    _rename(model.graph)
    return model.SerializeToString(deterministic=True)


def _steering_inputs(node: NodeProto) -> list[str]:
    return [node.input[n] for n in _STEERING.get(operator(node), ()) if n < len(node.input)]


def _rename(graph: onnx.GraphProto) -> None:
    for tensor in graph.initializer:
        tensor.name = engine_name(tensor.name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = engine_name(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = map(engine_name, list(node.input)), map(engine_name, list(node.output))
        node.name = next(filter(None, node.output))  # the provider tells nodes apart by name when it looks for cycles
        for inner in subgraphs(node):
            _rename(inner)
