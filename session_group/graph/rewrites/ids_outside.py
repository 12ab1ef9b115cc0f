"""Moves what a dense graph still computes from ids (masks, casts, arithmetic) into the index graph, for TensorRT."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from session_group.graph.facts import Facts
from session_group.graph.graph import Graph, operator, reads, subgraphs, value_info
from session_group.graph.rewrites.lift import Lifted
from session_group.plan import OWNER, USER_PREFIX

SIZES = frozenset({"Shape", "Size"})  # these read no value
_STAND_IN_OPSET = 9  # ConstantOfShape


def id_values(graph: Graph, is_integer: Callable[[str], bool]) -> set[str]:
    """The integer inputs, and the integers that are computed from their values."""
    ids = {name for name in graph.inputs if name != OWNER and is_integer(name)}
    for node in graph.nodes:
        if operator(node) not in SIZES and not ids.isdisjoint(reads(node)):
            ids.update(filter(is_integer, node.output))
    return ids


def move_ids_outside(pieces: Lifted, facts: Facts) -> Lifted:
    """A value moves only if its first axis is that of its name's side, since a GPU session pads feeds by name."""
    dense = pieces.dense
    ids = id_values(dense, lambda name: name in facts and facts[name].dtype.kind in "iu")
    movable = _without_weights(dense, ids)

    def can_be_fed(name: str) -> bool:
        side = "users" if name.startswith(USER_PREFIX) else "rows"
        sound = name in facts and facts[name].side == side and facts[name].dtype.kind != "O"
        return sound and name in movable and name not in dense.outputs

    def declared(name: str, like: str, dtype: np.dtype[np.generic]) -> ValueInfoProto:
        fact = facts[like]
        return value_info(name, dtype, [fact.side, *(size if fact.static else None for size in fact.shape[1:])])

    nodes, stand_ins, fed = list[NodeProto](), list[NodeProto](), dict[str, ValueInfoProto]()
    for node in dense.nodes:
        if ids.isdisjoint(reads(node)):
            nodes.append(node)
        elif operator(node) not in SIZES and all(map(can_be_fed, node.output)):
            fed.update((name, declared(name, name, facts[name].dtype)) for name in node.output)
        elif operator(node) in SIZES and can_be_fed(source := node.input[0]) and dense.opset >= _STAND_IN_OPSET:
            if (zeros := f"{source}/zeros") not in fed:
                fed[zeros] = declared(zeros, source, np.dtype(np.float32))
                stand_ins.append(helper.make_node("Shape", [source], [f"{zeros}/shape"]))
                stand_ins.append(helper.make_node("ConstantOfShape", [f"{zeros}/shape"], [zeros]))
            nodes.append(NodeProto.FromString(node.SerializeToString()))
            nodes[-1].input[0] = zeros
        else:
            nodes.append(node)
    rest = replace(dense, nodes=tuple(nodes), inputs=dense.inputs | fed).with_used_inputs()
    if not (outputs := {name: value for name, value in fed.items() if name in rest.inputs}):
        return pieces
    return Lifted(_extended(pieces.index, dense, stand_ins, outputs), pieces.blocks, rest)


def _without_weights(graph: Graph, ids: set[str]) -> set[str]:
    """The values that integer inputs and constants alone decide."""
    known = {*graph.constants, OWNER, *(ids & graph.inputs.keys())}
    for node in graph.nodes:
        if known.issuperset(reads(node)) and not any(subgraphs(node)):
            known.update(node.output)
    return known


def _extended(
    index: Graph | None, dense: Graph, stand_ins: Iterable[NodeProto], outputs: dict[str, ValueInfoProto]
) -> Graph:
    index = index or replace(dense, nodes=(), inputs={}, outputs={}, weights={}, constants={})
    added = (node for node in dense.nodes if index.producers.keys().isdisjoint(node.output))
    free = {name: value_info(name, _dtype(value), None) for name, value in outputs.items()}
    return replace(
        index,
        nodes=(*index.nodes, *added, *stand_ins),
        inputs=dense.inputs | index.inputs,
        outputs=index.outputs | free,
        constants=dense.constants | index.constants,
    ).with_used_inputs()


def _dtype(value: ValueInfoProto) -> np.dtype[np.generic]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
