"""Cuts a dense graph into stages, which the CPU's dense kernel and ONNX Runtime run in turn."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from onnx import NodeProto, ValueInfoProto

from session_group.graph.graph import Graph, reads, value_info
from session_group.graph.rewrites.chain_steps import Samples, StepReader, with_epilogues, without_copies
from session_group.graph.rewrites.precision import find_layers
from session_group.plan import USER_PREFIX, Chain, Fusion, Int8Layer, Packed, Stage, Step
from session_group.tensors import Array


def plan_stages(
    exact: Graph,
    lowered: Graph,
    int8: Mapping[str, Int8Layer],
    samples: Samples,
    parameters: Mapping[str, Array],
    quantised: Collection[str],
) -> Fusion | None:
    """None if no layer suits the kernel.

    `lowered` has a node in place of each of `exact`'s, and `parameters` has the values of its `computed_parameters`.
    `quantised` are the INT8 layers and all that they are computed from, in the graph that `exact` may be a part of.
    """
    reader = StepReader(exact, samples, int8, parameters)
    nodes = {_name(node): node for node in exact.nodes if _name(node) in exact.sources}
    steps = {name: found for name, node in nodes.items() if (found := reader.read(node))}
    # ONNX Runtime rounds a product of one row otherwise than one of many, and quantising would magnify that last bit.
    layers = find_layers(exact).keys() & quantised
    while True:
        levels = _levels(nodes, steps)
        useful = _joined_to(layers & steps.keys(), nodes, levels)
        if useful == steps.keys():
            break
        steps = {name: steps[name] for name in steps if name in useful}
    if not steps:
        return None

    stages = []
    for level in sorted(set(levels.values())):
        own = [name for name in nodes if levels[name] == level]
        later = {read for name, node in nodes.items() if levels[name] > level for read in reads(node)}
        wanted = [value for name in own for value in nodes[name].output if value in later or value in exact.outputs]
        if level % 2:
            stages.append(Stage(chains=_chains([steps[name] for name in own], wanted, reader)))
        else:
            stages.append(_runtime_stage(lowered, own, wanted, samples))
    if rest := [name for name in exact.outputs if name not in levels]:  # constants, and inputs passed on
        stages.append(_runtime_stage(lowered, (), rest, samples))
    operands = {operand.name for found in steps.values() for step in found for operand in step.operands if operand}
    computed = with_outputs(exact, [name for name in parameters if name in operands])
    return Fusion(
        stages=tuple(stages),
        outputs=tuple(exact.outputs),
        constants=Packed.of(reader.constants),
        parameters=computed.as_dense() if computed.outputs else None,
        nodes=tuple(steps),
    )


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """The part of a graph that computes some values."""
    return replace(graph, outputs={name: ValueInfoProto(name=name) for name in names}).with_used_inputs()


def _name(node: NodeProto) -> str:
    return next(filter(None, node.output))


def _levels(nodes: Mapping[str, NodeProto], in_kernel: Collection[str]) -> dict[str, int]:
    """The earliest stage that can make each value. The kernel has the odd ones."""
    levels: dict[str, int] = {}
    for name, node in nodes.items():
        earliest = max((levels.get(read, 0) for read in reads(node)), default=0)
        levels.update(dict.fromkeys(filter(None, node.output), earliest + (earliest % 2 != (name in in_kernel))))
    return levels


def _joined_to(layers: Collection[str], nodes: Mapping[str, NodeProto], levels: Mapping[str, int]) -> set[str]:
    """These layers and all that is connected to one within its stage. Nothing else would repay a change of hands."""
    links = [{name, read} for name, node in nodes.items() for read in node.input if levels.get(read) == levels[name]]
    found = set(layers)
    while more := [link for link in links if len(link & found) == 1]:
        found.update(*more)
    return found


def _chains(nodes: Sequence[Sequence[Step]], wanted: Collection[str], reader: StepReader) -> tuple[Chain, ...]:
    """One for each kind of row. The users' come first, since the others gather from them."""
    sides = {
        step.target: (not steps[-1].target.startswith(USER_PREFIX), reader.rows(steps[-1].target))
        for steps in nodes
        for step in steps
    }
    groups: dict[tuple[bool, object], list[Step]] = {}
    for step in without_copies([step for steps in nodes for step in steps], wanted):
        groups.setdefault(sides[step.target], []).append(step)
    chains: list[Chain] = []
    kept = set(wanted)
    for key in sorted(groups, key=lambda key: key[0], reverse=True):
        steps = with_epilogues(groups[key], kept)
        made, operands = {step.target for step in steps}, [one for step in steps for one in step.operands if one]
        inputs, gathered = (
            {one.name: reader.width(one.name) for one in operands if one.kind == kind and one.name not in made}
            for kind in ("rows", "gathered")
        )
        outputs = {step.target: step.width for step in steps if step.target in kept}
        chains.insert(0, Chain(tuple(steps), inputs, gathered, outputs))
        kept.update(inputs, gathered)
    return tuple(chains)


def _runtime_stage(graph: Graph, own: Collection[str], wanted: Sequence[str], samples: Samples) -> Stage:
    """Nodes that read no input, such as those that make constants, are in each stage that needs them."""
    nodes = tuple(node for node in graph.nodes if _name(node) in own or _name(node) not in graph.sources)
    made = {name for node in nodes for name in node.output}
    inputs = {}
    for name in dict.fromkeys([*(read for node in nodes for read in reads(node)), *wanted]):
        if name in graph.sources and name not in made:
            inputs[name] = graph.inputs.get(name) or value_info(name, samples[0][name].dtype, None)
    part = with_outputs(replace(graph, nodes=nodes, inputs=inputs), wanted)
    return Stage(model=part.serialised(weights_as_inputs=False), weights=tuple(part.weights))
