"""A graph's inputs and outputs, as tensors that the wire can carry."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from session_group.errors import ModelError
from session_group.graph.export import NUMERIC
from session_group.graph.graph import Graph, attribute, operator, value_info
from session_group.plan import Port
from session_group.tensors import datatype_of, quote


def with_tensor_outputs(graph: Graph) -> Graph:
    """Returns what ZipMap was given, a matrix with a column for each class, instead of its list of maps."""
    nodes, outputs = list(graph.nodes), dict(graph.outputs)
    for name in graph.outputs:
        node = graph.producers.get(graph.origin(name))
        if node is not None and operator(node) == "ai.onnx.ml.ZipMap":
            classes = attribute(node, "classlabels_int64s") or attribute(node, "classlabels_strings")
            nodes.remove(graph.producers[name])
            nodes.append(helper.make_node("Identity", node.input, [name]))
            outputs[name] = value_info(name, np.dtype(np.float32), [None, len(classes)])
    shell = graph.shell
    if not graph.opset:
        shell = type(shell).FromString(shell.SerializeToString())
        shell.opset_import.append(helper.make_opsetid("", 13))
    return replace(graph, shell=shell, nodes=tuple(nodes), outputs=outputs).pruned()


def with_free_outputs(graph: Graph) -> Graph:
    """Without the outputs' declared shapes, whose named axes ONNX Runtime would take at their word."""
    outputs = {name: ValueInfoProto.FromString(value.SerializeToString()) for name, value in graph.outputs.items()}
    for value in outputs.values():
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return replace(graph, outputs=outputs)


def port(value: ValueInfoProto, role: str) -> Port:
    """An output that is a sequence of tensors is sent as one tensor, stacked along a new first axis."""
    kind = value.type
    if role == "output" and kind.HasField("sequence_type") and kind.sequence_type.elem_type.HasField("tensor_type"):
        inner = port(ValueInfoProto(name=value.name, type=kind.sequence_type.elem_type), role)
        return Port(inner.name, inner.datatype, None if inner.shape is None else (-1, *inner.shape))
    element = kind.tensor_type.elem_type
    if element not in NUMERIC and element != TensorProto.STRING:
        what = TensorProto.DataType.Name(element) if element else kind.WhichOneof("value") or "untyped"
        raise ModelError(
            f"{role} {quote(value.name)} is {what.removesuffix('_type')}, which the inference protocol here cannot "
            "carry; export it as a tensor of numbers, booleans or strings"
        )
    datatype = datatype_of(np.empty(0, NUMERIC.get(element, object)))
    if not kind.tensor_type.HasField("shape"):
        return Port(value.name, datatype, None)
    sizes = (dim.dim_value if dim.HasField("dim_value") else -1 for dim in kind.tensor_type.shape.dim)
    return Port(value.name, datatype, tuple(max(size, -1) for size in sizes))


def axis_names(value: ValueInfoProto) -> list[int | str | None]:
    dims = value.type.tensor_type.shape.dim
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None for dim in dims
    ]


def has_free_length(value: ValueInfoProto) -> bool:
    return any(dim.dim_value <= 0 for dim in value.type.tensor_type.shape.dim[1:])


def with_first_axis(value: ValueInfoProto, name: str, axis: str) -> ValueInfoProto:
    renamed = ValueInfoProto.FromString(value.SerializeToString())
    renamed.name = name
    renamed.type.tensor_type.shape.dim[0].dim_param = axis
    return renamed
