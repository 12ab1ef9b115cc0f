"""Writes lower precision into a dense graph, layer by layer. A row's scale never depends on another row."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from session_group.derived_weights import Half, Int8, Transpose
from session_group.graph.editor import Editor
from session_group.graph.graph import Graph, attribute, operator
from session_group.graph.rewrites.split import is_linear_layer, is_plain

Level: TypeAlias = Literal["fp32", "fp16", "bf16", "int8", "int8 by row"]
MIN_OPSET: dict[str, int] = {"fp16": 11, "bf16": 14, "int8": 10}
_HALVES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_CONTRIB = "com.microsoft"
_SMALLEST_SIDE, _SMALLEST_MATRIX = 8, 512


class Range(NamedTuple):
    low: float
    high: float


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


def is_worth_lowering(graph: Graph, node: NodeProto) -> bool:
    _, _, inputs, outputs = weight_of(graph, node)
    return min(inputs, outputs) >= _SMALLEST_SIDE and inputs * outputs >= _SMALLEST_MATRIX


def lower(graph: Graph, levels: Mapping[str, Level], ranges: Mapping[str, Range], *, emulate: bool = False) -> Graph:
    """`ranges` has the calibrated range of each `int8` layer's input.

    With `emulate`, half precision is rounded to but computed in FP32, which every CPU can do.
    """
    return _Lowerer(graph, ranges, emulate).rewrite(levels)


class _Lowerer:
    def __init__(self, graph: Graph, ranges: Mapping[str, Range], emulate: bool) -> None:
        self._graph, self._ranges, self._emulate = graph, ranges, emulate
        self._editor = Editor(graph, "precision")
        self._halves: dict[str, str] = {}  # the half-precision twin of an FP32 value
        self._quantised: dict[tuple[str, Level], tuple[str, str, str]] = {}

    def rewrite(self, levels: Mapping[str, Level]) -> Graph:
        for node in self._graph.nodes:
            level = levels.get(node.output[0], "fp32")
            if level in _HALVES:
                self._half_layer(node, level)
            elif level != "fp32":
                self._int8_layer(node, level)
            else:
                self._editor.keep(node)
                if operator(node) == "Relu" and node.input[0] in self._halves:  # exact, so a chain needs no casts
                    self._halves[node.output[0]] = self._editor.add("Relu", self._halves[node.input[0]])
        shell = onnx.ModelProto.FromString(self._graph.shell.SerializeToString())
        if self._quantised and all(entry.domain != _CONTRIB for entry in shell.opset_import):
            shell.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        return self._editor.finish(shell=shell)

    def _half_layer(self, node: NodeProto, level: Level) -> None:
        editor = self._editor

        def narrowed(name: str) -> str:
            value = editor.add("Cast", name, to=_HALVES[level])
            return editor.add("Cast", value, to=TensorProto.FLOAT) if self._emulate else value

        for name in filter(None, node.input):
            if name not in self._halves:
                weight = self._graph.weights.get(self._graph.origin(name))
                if weight and level == "fp16" and not self._emulate:
                    self._halves[name] = editor.derive(self._graph.origin(name), np.float16, weight.shape, Half())
                else:  # NumPy has no BF16, so those weights are cast on the device
                    self._halves[name] = narrowed(name)
        given = {"transB": 1} if attribute(node, "transB", 0) else {}
        result = editor.add(node.op_type, *(self._halves[name] for name in node.input if name), **given)  # type: ignore[arg-type]
        self._halves[node.output[0]] = narrowed(result) if self._emulate else result
        editor.add("Cast", self._halves[node.output[0]], to=TensorProto.FLOAT, output=node.output[0])

    def _int8_layer(self, node: NodeProto, level: Level) -> None:
        editor, (weight, _, inputs, outputs) = self._editor, weight_of(self._graph, node)
        upright = [Transpose()] * attribute(node, "transB", 0)
        values = editor.derive(weight, np.int8, (inputs, outputs), *upright, Int8(scales=False))
        scales = editor.derive(weight, np.float32, (outputs,), *upright, Int8(scales=True))
        if (node.input[0], level) not in self._quantised:
            self._quantised[node.input[0], level] = self._quantise(node.input[0], level)
        data, scale, zero = self._quantised[node.input[0], level]
        bias = node.input[2] if len(node.input) > 2 else ""
        fused = level == "int8" and bias in self._graph.weights and self._graph.weights[bias].shape == (outputs,)
        fixed = scale if level == "int8" else editor.constant(1, np.float32)
        arguments = (data, values, fixed, scales, zero, *(["", bias] if fused else []))
        result = editor.add("MatMulIntegerToFloat", *arguments, domain=_CONTRIB)
        if level != "int8":
            result = editor.add("Mul", result, scale)
        editor.add(
            "Add" if bias and not fused else "Identity",
            result,
            *([bias] if bias and not fused else []),
            output=node.output[0],
        )

    def _quantise(self, name: str, level: Level) -> tuple[str, str, str]:
        """A value as UINT8, its scale and its zero point."""
        editor = self._editor
        if level == "int8":
            low, high = min(self._ranges[name].low, 0), max(self._ranges[name].high, 0)
            step = max((high - low) / 255, 1e-30)
            scale, zero = editor.constant(step, np.float32), editor.constant(round(-low / step), np.uint8)
            return editor.add("QuantizeLinear", name, scale, zero), scale, zero
        maker = self._graph.producers.get(name)
        positive = maker is not None and operator(maker) in ("Relu", "Sigmoid")
        largest = editor.reduce("ReduceMax", name if positive else editor.add("Abs", name), -1, keep=True)
        step_of = editor.constant(1 / (255 if positive else 127), np.float32)
        scale = editor.add("Add", editor.add("Mul", largest, step_of), editor.constant(1e-30, np.float32))
        zero, scaled = (
            editor.constant(0 if positive else 128, np.uint8),
            editor.add("Mul", name, editor.add("Reciprocal", scale)),
        )
        return editor.add("QuantizeLinear", scaled, editor.constant(1, np.float32), zero), scale, zero
