"""Goes through a graph's nodes in order, applies each one's rule, and checks what must hold for every operator."""

from collections import ChainMap
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import onnx
from onnx import GraphProto, NodeProto, numpy_helper

from session_group.graph.graph import Graph, all_nodes, operator, reads
from session_group.graph.independence.control_flow import CONTROL_FLOW
from session_group.graph.independence.rules import RULES
from session_group.graph.independence.rules.elementwise import identity
from session_group.graph.independence.sizes import counts_rows, per_row
from session_group.graph.independence.values import ALONG_ROWS, READS_COUNT, Call, Findings, UnprovenError, Value
from session_group.graph.ports import axis_names
from session_group.plan import CHECKED_PREFIX
from session_group.tensors import quote

_Scope = MutableMapping[str, Value]
_SHAPE_ONLY = {"Shape": 0, "Size": 0, "CastLike": 1}  # from this position on, an operator reads no entry of its inputs
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Walk:
    def __init__(self, graph: Graph, inputs: dict[str, Value]) -> None:
        self._graph = graph
        self.findings = Findings()
        self.values = {name: Value.of(array) for name, array in graph.constants.items()} | inputs
        self.values |= {name: Value(kind.shape) for name, kind in graph.weights.items()}
        self.values |= {tensor.name: Value(tuple(tensor.dims)) for tensor in graph.shell.graph.initializer}
        self._walk(graph.nodes, self.values, self.findings)

    def _walk(self, nodes: Iterable[NodeProto], scope: _Scope, findings: Findings) -> None:
        for node in nodes:
            inputs = [scope.get(name, Value(None)) if name else None for name in node.input]
            call = Call(node, inputs, self._graph.opset, findings)
            try:
                results = self._apply(call, scope)
                reason = "has an output that is not known to treat candidates apart"
            except UnprovenError as error:
                results, reason = [], str(error)
            except (ValueError, IndexError, TypeError, ZeroDivisionError, OverflowError):
                # The graph has not been validated, and a branch that is never taken may hold anything.
                results, reason = [], "has inputs or attributes of a form that is not followed"
            for position, name in enumerate(node.output):
                scope[name] = results[position] if position < len(results) else self._lost(node, name, scope, reason)

    def _apply(self, call: Call, scope: _Scope) -> list[Value]:
        kind = operator(call.node)
        if kind in CONTROL_FLOW:
            results = CONTROL_FLOW[kind](call, partial(self._body, scope, call.findings))
        elif kind == "Reshape" and CHECKED_PREFIX in call.node.output[0]:
            return [identity(call)]
        elif kind in RULES:
            results = found if isinstance(found := RULES[kind](call), list) else [found]
        else:
            raise UnprovenError("is not among the operators known to treat candidates apart")
        return [_checked(call, result, own_layout=kind in CONTROL_FLOW) for result in results]

    def _body(self, scope: _Scope, findings: Findings, body: GraphProto, inputs: Sequence[Value]) -> list[Value]:
        own = {tensor.name: Value.of(numpy_helper.to_array(tensor)) for tensor in body.initializer}
        own.update(zip((value.name for value in body.input), inputs, strict=True))
        inner, conditional = ChainMap(own, scope), Findings()  # a body may never run, so it rules out no request
        self._walk(body.node, inner, conditional)
        findings.min_rows = max(findings.min_rows, conditional.min_rows)
        return [inner.get(value.name, Value(None)) for value in body.output]

    def _lost(self, node: NodeProto, name: str, scope: _Scope, reason: str) -> Value:
        """An output that no rule describes. It is harmless if nothing that differs between rows went into it."""
        inputs = [scope.get(source, Value(None)) for source in reads(node)]
        random = any(inner.op_type.startswith(_RANDOM) for inner in all_nodes([node]))
        if random or not all(value.is_common for value in inputs):
            return Value(None, fault=next((v.fault for v in inputs if v.fault), None) or _blame(node, reason))
        from_weights = name in self._graph.producers and name not in self._graph.sources
        return Value(self._inferred.get(name) if from_weights else None)

    @cached_property
    def _inferred(self) -> dict[str, tuple[int, ...]]:
        """The shapes that ONNX itself can work out in full."""
        try:
            model = onnx.shape_inference.infer_shapes(self._graph.serialised(weights_as_inputs=True))
        except onnx.shape_inference.InferenceError:  # it is stricter than ONNX Runtime
            return {}
        shapes = {v.name: axis_names(v) for v in model.graph.value_info if v.type.tensor_type.HasField("shape")}
        numbers = {name: tuple(size for size in shape if isinstance(size, int)) for name, shape in shapes.items()}
        return {name: shape for name, shape in numbers.items() if len(shape) == len(shapes[name])}


def _checked(call: Call, result: Value, *, own_layout: bool) -> Value:
    """A rule's result, with the faults and the layout of rows that it inherits."""
    read = {n: value for n, value in enumerate(call.inputs[: _SHAPE_ONLY.get(operator(call.node))]) if value}
    if any(value.shape is None and value.fault for value in call.given()):
        raise UnprovenError("reads a value whose shape is not known")
    counting = [size for size in result.shape or () if counts_rows(size)]
    if len(counting) > 1:
        raise UnprovenError("pairs each candidate with every other")
    if counting and per_row(counting[0]) is None:
        raise UnprovenError(READS_COUNT)
    if not own_layout:
        outers = {value.outer for value in read.values() if value.axis is not None}
        picks_own_row = any(read[n].positions for n in call.cleared if n in read)
        if outers and not counting and not picks_own_row:
            raise UnprovenError(ALONG_ROWS)
        if len(outers) > 1:
            raise UnprovenError("joins values whose candidates lie in different orders")
        result = replace(result, outer=(result.outer or next(iter(outers), 1)) if counting else None)
    elif counting and result.outer is None:
        result = replace(result, outer=1)

    fault = result.fault or next((value.fault for value in read.values() if value.fault), None)
    for value in (value for n, value in read.items() if n not in call.cleared and not fault):
        if value.positions:
            fault = _blame(call.node, "uses the candidates' places in the list")
        elif value.holds_count and (result.content is None or own_layout):
            fault = _blame(call.node, READS_COUNT)
    return Value(result.shape, result.outer, fault=fault) if fault else result


def _blame(node: NodeProto, reason: str) -> str:
    return f"{node.op_type} node {quote(node.name or next(filter(None, node.output), ''))} {reason}"
