"""Which nodes TensorRT would take, by asking its own parser as ONNX Runtime's provider does. It needs no GPU."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import groupby
from typing import Any

import onnx
from msgspec import Struct

from session_group.errors import DeviceError
from session_group.graph.graph import reads


class NodeReport(Struct, frozen=True):
    name: str
    operator: str
    reason: str = ""  # why it is left out


class Partitions(Struct, frozen=True):
    parser: str
    partitions: list[list[NodeReport]]
    left_out: list[NodeReport]


class Parser:
    def __init__(self, *, gpu: bool) -> None:
        """The builder of `tensorrt` cannot be made without a GPU; that of `tensorrt-rtx` can."""
        for name in ("tensorrt", "tensorrt_rtx")[not gpu :]:
            with suppress(ImportError, OSError, RuntimeError, TypeError):
                self.library: Any = import_module(name)
                self.logger = self.library.Logger(self.library.Logger.INTERNAL_ERROR)
                self.builder = self.library.Builder(self.logger)
                self.name = f"{name} {self.library.__version__}"
                return
        raise DeviceError(
            "there is no TensorRT parser; install `tensorrt-rtx`, which needs no GPU, or Freshrank's `tensorrt` extra "
            "on a machine with one"
        )

    def network(self) -> Any:
        return self.builder.create_network(1 << int(self.library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def ask(self, model: bytes) -> tuple[bool, list[list[int]], dict[str, str]]:
        """Whether it takes the whole model, the runs of nodes that it may take, and its objections by node."""
        network = self.network()
        parser = self.library.OnnxParser(network, self.logger)
        whole = parser.supports_model_v2(model)
        errors = [parser.get_error(number) for number in reversed(range(parser.num_errors))]
        runs = [list(parser.get_subgraph_nodes(number)) for number in range(parser.num_subgraphs)]
        return whole, runs, {error.node_name(): " ".join(error.desc().split())[:300] for error in errors}


def find_partitions(parser: Parser, model: bytes, excluded: Mapping[str, str], min_nodes: int) -> Partitions:
    """The provider may still join these, where that makes no cycle."""
    whole = onnx.ModelProto.FromString(model)
    nodes = list(whole.graph.node)
    reasons = {node.name: excluded[node.op_type] for node in nodes if node.op_type in excluded}
    pending = [list(run) for out, run in groupby(nodes, lambda node: node.op_type in excluded) if not out][::-1]
    taken: list[list[onnx.NodeProto]] = []
    while pending:
        accepted, parts, objections = parser.ask(cut_out(whole, run := pending.pop()))
        if accepted and len(run) >= min_nodes:
            taken.append(run)
        elif accepted:
            small = f"its partition has {len(run)} of the {min_nodes} nodes that tensorrt_min_nodes asks for"
            reasons.update((node.name, small) for node in run)
        else:
            general = objections.get("", "it gave no reason")
            reasons.update((n.name, f"TensorRT refuses it: {objections.get(n.name, general)}") for n in run)
            pending.extend([run[n] for n in part] for part in reversed(parts) if 0 < len(part) < len(run))
    inside = {node.name for run in taken for node in run}
    return Partitions(
        parser.name,
        [[NodeReport(node.name, node.op_type) for node in run] for run in taken],
        [NodeReport(node.name, node.op_type, reasons[node.name]) for node in nodes if node.name not in inside],
    )


def cut_out(whole: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> bytes:
    """Some nodes of an engine's graph, as a model."""
    graph, own = whole.graph, {node.name for node in nodes}
    declared = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    made = [name for node in nodes for name in node.output if name]
    read = dict.fromkeys(name for node in nodes for name in reads(node))
    wanted = {name for node in graph.node if node.name not in own for name in reads(node)}
    wanted.update(value.name for value in graph.output)
    part = onnx.helper.make_graph(
        nodes,
        graph.name,
        [declared[name] for name in read if name in declared and name not in made],
        [declared.get(name) or onnx.ValueInfoProto(name=name) for name in made if name in wanted],
        [tensor for tensor in graph.initializer if tensor.name in read],
    )
    model = onnx.helper.make_model(
        part, ir_version=whole.ir_version, opset_imports=whole.opset_import, functions=whole.functions
    )
    return model.SerializeToString()
