"""The form of a model that the analyses and rewrites work on: sorted nodes, with weights known only by type."""

import graphlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto, helper, inliner, numpy_helper

from session_group.delta import TensorType
from session_group.derived_weights import Derived
from session_group.errors import ModelError
from session_group.graph.export import Export, mark_external
from session_group.plan import DenseGraph
from session_group.tensors import Array

VIEWS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
# From this position on, an operator's inputs steer it. ONNX Runtime needs their values when it builds a session.
_CONTROL_INPUTS = {
    "Range": 0,
    **dict.fromkeys(("Clip", "Dropout", "OneHot", "Pad", "Pow", "Resize", "Upsample"), 1),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), 1),  # it fuses these only round constant scales
    "NonMaxSuppression": 2,
}
_LARGEST_CONSTANT_BYTES = 2**20


@dataclass(frozen=True)
class Graph:
    """Weights can change from version to version. Constants are part of the graph, and rewrites may rely on them."""

    shell: onnx.ModelProto  # operator sets, functions and the initializers that NumPy cannot hold
    nodes: tuple[NodeProto, ...]
    inputs: dict[str, ValueInfoProto]
    outputs: dict[str, ValueInfoProto]
    weights: dict[str, TensorType]
    constants: dict[str, Array]
    derived: dict[str, Derived] = field(default_factory=dict)  # the weights that rewrites made

    @classmethod
    def of(cls, export: Export) -> "Graph":
        model = _inlined(export.model)
        source, shell = model.graph, onnx.ModelProto()
        shell.CopyFrom(model)
        for member in ("node", "input", "output"):
            shell.graph.ClearField(member)
        nodes = _sorted(source.node)
        steering = {
            name
            for node in all_nodes(nodes)
            if node.op_type in _CONTROL_INPUTS
            for name in node.input[_CONTROL_INPUTS[node.op_type] :]
        }
        outputs = {value.name: value for value in source.output}
        weights = {
            name: TensorType(tensor.dtype, tensor.shape)
            for name, tensor in export.tensors.items()
            if (tensor.dtype.kind == "f" or tensor.nbytes > _LARGEST_CONSTANT_BYTES)
            and tensor.nbytes
            and name not in steering
            and name not in outputs
        }
        constants = {name: np.array(export.array(name)) for name in export.tensors if name not in weights}
        return cls(shell, nodes, {value.name: value for value in source.input}, outputs, weights, constants)

    @cached_property
    def producers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def consumers(self) -> dict[str, list[NodeProto]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in reads(node):
                consumers[name].append(node)
        return dict(consumers)

    @cached_property
    def sources(self) -> dict[str, frozenset[str]]:
        """For each value that depends on any, the inputs that it depends on."""
        sources = {name: frozenset([name]) for name in self.inputs}
        for node in self.nodes:
            if found := frozenset().union(*(sources.get(name, ()) for name in reads(node))):
                sources.update((name, found) for name in node.output if name)
        return sources

    @property
    def opset(self) -> int:
        return max((entry.version for entry in self.shell.opset_import if entry.domain in ("", "ai.onnx")), default=0)

    def constant(self, name: str) -> Array | None:
        if name in self.constants:
            return self.constants[name]
        node = self.producers.get(name)
        if node is None or operator(node) != "Constant":
            return None
        value = helper.get_attribute_value(node.attribute[0])
        return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)

    def origin(self, name: str) -> str:
        """A value's name behind any Identity nodes."""
        while (node := self.producers.get(name)) is not None and operator(node) == "Identity":
            name = node.input[0]
        return name

    def recipe(self, weight: str) -> Derived:
        return self.derived.get(weight) or Derived(weight)

    def upstream(self, names: Iterable[str]) -> set[str]:
        """These values and all that they are computed from."""
        needed = set(names)
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(reads(node))
        return needed

    def pruned(self) -> "Graph":
        """Without the nodes, weights and constants that no output needs. Inputs stay."""
        needed = self.upstream(self.outputs)
        return replace(
            self,
            nodes=tuple(node for node in self.nodes if not needed.isdisjoint(node.output)),
            weights={name: kind for name, kind in self.weights.items() if name in needed},
            constants={name: value for name, value in self.constants.items() if name in needed},
            derived={name: rule for name, rule in self.derived.items() if name in needed},
        )

    def with_used_inputs(self) -> "Graph":
        used = self.upstream(self.outputs)
        return replace(self, inputs={name: value for name, value in self.inputs.items() if name in used}).pruned()

    def as_dense(self) -> DenseGraph:
        return DenseGraph(self.serialised(weights_as_inputs=True), tuple(self.weights))

    def serialised(self, *, weights_as_inputs: bool) -> bytes:
        """As an ONNX model, whose weights are either inputs or external initializers for the session to supply."""
        model = onnx.ModelProto()
        model.CopyFrom(self.shell)
        graph = model.graph
        graph.node.extend(self.nodes)
        graph.input.extend(self.inputs.values())
        graph.output.extend(self.outputs.values())
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in self.constants.items())
        for name, (dtype, shape) in self.weights.items():
            if weights_as_inputs:
                graph.input.append(value_info(name, dtype, shape))
            else:
                tensor = graph.initializer.add(name=name, dims=shape, data_type=helper.np_dtype_to_tensor_dtype(dtype))
                mark_external(tensor, "supplied", 0, int(np.prod(shape)) * dtype.itemsize)
        return model.SerializeToString(deterministic=True)


def operator(node: NodeProto) -> str:
    """The operator's name, with its domain unless that is the standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def value_info(name: str, dtype: np.dtype[Any], shape: Iterable[int | str | None] | None) -> ValueInfoProto:
    dims = None if shape is None else list(shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims)


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    for entry in node.attribute:
        yield from [entry.g] if entry.HasField("g") else entry.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names.extend(name for name in used if name not in own)
    return list(dict.fromkeys(names))


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """With local functions replaced by their bodies, but for any that import other operator sets."""
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise ModelError(f"the model's local functions are not valid: {error}") from error


def _sorted(source: Iterable[NodeProto]) -> tuple[NodeProto, ...]:
    nodes = tuple(source)
    maker = {name: position for position, node in enumerate(nodes) for name in node.output}
    needs = {position: [maker[name] for name in reads(node) if name in maker] for position, node in enumerate(nodes)}
    if all(earlier < position for position, before in needs.items() for earlier in before):
        return nodes
    try:
        return tuple(nodes[position] for position in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError("the model's graph has a cycle") from error
