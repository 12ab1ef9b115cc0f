"""Writes lower precision into a dense graph, layer by layer. A row's scale never depends on another row."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from session_group.derived_weights import INT8_LIMIT, SMALLEST_SCALE, Half, InputScale, Int8, Switch, Transpose
from session_group.graph.editor import Editor
from session_group.graph.graph import Graph, attribute, operator, value_info
from session_group.graph.rewrites.split import is_linear_layer, is_plain
from session_group.plan import Int8Layer, Precision

MIN_OPSET: dict[str, int] = {"fp16": 11, "bf16": 14, "int8": 10}
_HALVES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_CONTRIB = "com.microsoft"
_SMALLEST_SIDE, _SMALLEST_MATRIX = 8, 512
_MOST_INPUTS = 2**17  # the sums of more could overflow 32 bits


class CalibratedLayer(NamedTuple):
    """The names of a layer's weights in TensorRT's INT8."""

    switch: str
    fallback: str  # the switch for FP16, which counts while the other is off
    values: str  # [outputs, inputs], the order that INT8 tensor cores read
    scales: str  # one for each output
    input_scale: str


def find_layers(graph: Graph) -> dict[str, NodeProto]:
    """The FP32 layers, by the names of their outputs."""
    return {
        node.output[0]: node
        for node in graph.nodes
        if is_linear_layer(graph, node) and is_plain(node) and weight_of(graph, node)[1] == np.float32
    }


def weight_of(graph: Graph, node: NodeProto) -> tuple[str, np.dtype[np.generic], int, int]:
    """A layer's weight, with its type and its numbers of inputs and outputs."""
    name = graph.origin(node.input[1])
    dtype, shape = graph.weights[name]
    return name, dtype, shape[attribute(node, "transB", 0)], shape[1 - attribute(node, "transB", 0)]


def why_not_lowered(graph: Graph, node: NodeProto, precision: Precision) -> str | None:
    """What keeps a layer in FP32, whatever its weights."""
    _, _, inputs, outputs = weight_of(graph, node)
    if graph.opset < MIN_OPSET[precision]:
        return f"{precision} needs an export with opset {MIN_OPSET[precision]} or later"
    if min(inputs, outputs) < _SMALLEST_SIDE or inputs * outputs < _SMALLEST_MATRIX:
        return "it is too small to gain"
    return f"it has more than {_MOST_INPUTS} inputs" if precision == "int8" and inputs > _MOST_INPUTS else None


def switched(
    graph: Graph, layers: Collection[str], precision: Precision
) -> tuple[Graph, dict[str, str], dict[str, Int8Layer]]:
    """A graph in which each of the layers is in low precision or in FP32, as a weight of its own says: its switch.

    Half precision is rounded to but computed in FP32, which every CPU can do. Also returns each layer's switch and,
    for INT8, its other weights.
    """
    nodes, switches, int8 = list(graph.nodes), dict[str, str](), {}
    weights, constants, derived = dict(graph.weights), dict(graph.constants), dict(graph.derived)
    for place, node in enumerate(graph.nodes):
        if (name := node.output[0]) not in layers:
            continue
        editor = Editor(graph, f"precision/{len(switches)}")
        switches[name] = editor.derive(weight_of(graph, node)[0], np.bool_, (1,), Switch(True))
        if precision == "int8":
            result, int8[name] = _int8_layer(graph, editor, node, switches[name])
        else:
            result = _emulated_layer(editor, node, precision)
        low = editor.finish(outputs=dict.fromkeys((result, switches[name])))
        weights, constants, derived = weights | low.weights, constants | low.constants, derived | low.derived
        nodes[place] = _either(switches[name], low.nodes, node)
    shell = onnx.ModelProto.FromString(graph.shell.SerializeToString())
    if int8 and all(entry.domain != _CONTRIB for entry in shell.opset_import):
        shell.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
    return (
        replace(graph, shell=shell, nodes=tuple(nodes), weights=weights, constants=constants, derived=derived),
        switches,
        int8,
    )


def switched_calibrated(graph: Graph, layers: Collection[str]) -> tuple[Graph, dict[str, CalibratedLayer]]:
    """As `switched`, but each of the layers is in TensorRT's INT8, in FP16 or in FP32."""
    halved, fallbacks, _ = switched(graph, layers, "fp16")
    nodes, made = list(halved.nodes), dict[str, CalibratedLayer]()
    weights, constants, derived = halved.weights, halved.constants, halved.derived
    for place, node in enumerate(graph.nodes):
        if (name := node.output[0]) not in layers:
            continue
        editor, (weight, _, inputs, outputs) = Editor(graph, f"calibrated/{len(made)}"), weight_of(graph, node)
        upright = [Transpose()] * attribute(node, "transB", 0)
        made[name] = layer = CalibratedLayer(
            switch=editor.derive(weight, np.bool_, (1,), Switch(True)),
            fallback=fallbacks[name],
            values=editor.derive(weight, np.int8, (outputs, inputs), *upright, Int8(False, INT8_LIMIT), Transpose()),
            scales=editor.derive(weight, np.float32, (outputs,), *upright, Int8(True, INT8_LIMIT)),
            input_scale=editor.derive(weight, np.float32, (1,), InputScale(1)),
        )
        result = _calibrated_layer(editor, node, layer, emulated=True)
        low = editor.finish(outputs=dict.fromkeys((result, layer.switch)))
        weights, constants, derived = weights | low.weights, constants | low.constants, derived | low.derived
        nodes[place] = _either(layer.switch, low.nodes, nodes[place])
    return replace(halved, nodes=tuple(nodes), weights=weights, constants=constants, derived=derived), made


def in_calibrated_int8(graph: Graph, emulated: Graph, layers: Mapping[str, CalibratedLayer]) -> Graph:
    """A graph for TensorRT, with some layers in INT8. They read the weights that `emulated` has for them."""
    graph = replace(graph, weights=graph.weights | emulated.weights, derived=graph.derived | emulated.derived)
    editor = Editor(graph, "int8")
    for node in graph.nodes:
        if layer := layers.get(node.output[0]):
            editor.add("Identity", _calibrated_layer(editor, node, layer, emulated=False), output=node.output[0])
        else:
            editor.keep(node)
    return editor.finish()


def _calibrated_layer(editor: Editor, node: NodeProto, layer: CalibratedLayer, *, emulated: bool) -> str:
    """TensorRT multiplies in INT8 where both sides of a product come from DequantizeLinear.

    It needs those nodes' scales when it builds the engine, and ours change with deltas. So the nodes have a scale
    of 1, and the real ones are weights that are applied before and after.
    """
    data = editor.add("Div", node.input[0], layer.input_scale)
    if emulated:  # in floats, since ONNX Runtime would fuse the other form into a product that saturates on some CPUs
        bounds = (editor.constant(bound, np.float32) for bound in (-INT8_LIMIT - 1, INT8_LIMIT))
        data = editor.add("Clip", editor.add("Round", data), *bounds)
        matrix = editor.add("Cast", layer.values, to=TensorProto.FLOAT)
    else:
        unit = editor.constant(1, np.float32), editor.constant(0, np.int8)
        data = editor.add("DequantizeLinear", editor.add("QuantizeLinear", data, *unit), *unit)
        matrix = editor.add("DequantizeLinear", layer.values, *unit)
    result = editor.add("MatMul", data, editor.add("Transpose", matrix, perm=[1, 0]))
    result = editor.add("Mul", editor.add("Mul", result, layer.scales), layer.input_scale)
    for bias in filter(None, node.input[2:]):
        result = editor.add("Add", result, bias)
    return result


def _either(switch: str, low: Collection[NodeProto], otherwise: NodeProto) -> NodeProto:
    """Takes the place of `otherwise`."""
    twin = NodeProto.FromString(otherwise.SerializeToString())
    twin.output[0] = f"{switch}/off"
    return helper.make_node("If", [switch], otherwise.output, then_branch=_branch(low), else_branch=_branch([twin]))


def _branch(nodes: Collection[NodeProto]) -> onnx.GraphProto:
    *_, last = nodes
    return helper.make_graph(list(nodes), last.output[0], [], [value_info(last.output[0], np.dtype(np.float32), None)])


def in_half(graph: Graph, layers: Collection[str], precision: Precision) -> Graph:
    """A graph for a GPU, with some layers in FP16 or BF16."""
    editor, halves = Editor(graph, "precision"), dict[str, str]()  # the half-precision twin of each FP32 value
    for node in graph.nodes:
        if node.output[0] not in layers:
            editor.keep(node)
            if operator(node) == "Relu" and node.input[0] in halves:  # exact, so a chain needs no casts
                halves[node.output[0]] = editor.add("Relu", halves[node.input[0]])
            continue
        for name in (name for name in node.input if name and name not in halves):
            if precision == "fp16" and (weight := graph.weights.get(graph.origin(name))):
                halves[name] = editor.derive(graph.origin(name), np.float16, weight.shape, Half())
            else:  # NumPy has no BF16, so those weights are cast on the device
                halves[name] = editor.add("Cast", name, to=_HALVES[precision])
        halves[node.output[0]] = _product(editor, node, [halves[name] for name in node.input if name])
        editor.add("Cast", halves[node.output[0]], to=TensorProto.FLOAT, output=node.output[0])
    return editor.finish()


def _product(editor: Editor, node: NodeProto, inputs: Collection[str]) -> str:
    return (
        editor.add(node.op_type, *inputs, transB=1)
        if attribute(node, "transB", 0)
        else editor.add(node.op_type, *inputs)
    )


def _emulated_layer(editor: Editor, node: NodeProto, precision: Precision) -> str:
    def rounded(name: str) -> str:
        return editor.add("Cast", editor.add("Cast", name, to=_HALVES[precision]), to=TensorProto.FLOAT)

    return rounded(_product(editor, node, [rounded(name) for name in node.input if name]))


def _int8_layer(graph: Graph, editor: Editor, node: NodeProto, switch: str) -> tuple[str, Int8Layer]:
    """What the dense kernel computes, in ONNX Runtime's operators."""
    weight, _, inputs, outputs = weight_of(graph, node)
    upright = [Transpose()] * attribute(node, "transB", 0)
    values = editor.derive(weight, np.int8, (inputs, outputs), *upright, Int8(scales=False))
    scales = editor.derive(weight, np.float32, (outputs,), *upright, Int8(scales=True))
    data, maker = node.input[0], graph.producers.get(graph.origin(node.input[0]))
    zero_point = 0 if maker is not None and operator(maker) in ("Relu", "Sigmoid") else 128
    one, zero = editor.constant(1, np.float32), editor.constant(zero_point, np.uint8)

    largest = editor.reduce("ReduceMax", editor.add("Abs", data) if zero_point else data, -1, keep=True)
    scale = editor.add("Mul", largest, editor.constant(1 / (255 - zero_point), np.float32))
    scale = editor.add("Add", scale, editor.constant(SMALLEST_SCALE, np.float32))
    quantised = editor.add("QuantizeLinear", editor.add("Mul", data, editor.add("Reciprocal", scale)), one, zero)
    result = editor.add("MatMulIntegerToFloat", quantised, values, one, scales, zero, domain=_CONTRIB)
    # A maximum can pass over a NaN, and a sum cannot. This is 0 for a finite row, and NaN for any other.
    total = editor.reduce("ReduceSum", data, -1, keep=True)
    result = editor.add("Mul", result, editor.add("Add", scale, editor.add("Sub", total, total)))
    for bias in filter(None, node.input[2:]):
        result = editor.add("Add", result, bias)
    return result, Int8Layer(switch, values, scales, zero_point)
