"""Turns a value of a graph into a term. Nothing is run, and what is not understood stays unlike anything else."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from session_group.graph.editor import TO_THE_END
from session_group.graph.graph import Graph, attribute, operator
from session_group.planning.bags.terms import NO_ELEMENTS, Term, add, element, is_scalar, multiply
from session_group.tensors import Array

_MODES = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}
_KEPT = frozenset({"Div", "Not", "Less", "Greater", "Equal", "Range", "Expand", "SequenceEmpty", "SequenceInsert"})
_COUNT_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT)


def with_types(graph: Graph) -> GraphProto:
    """With the type and shape of each value, as they follow from those of the inputs."""
    model = onnx.ModelProto.FromString(graph.serialised(weights_as_inputs=True))
    model.graph.ClearField("value_info")
    return onnx.shape_inference.infer_shapes(model, data_prop=True).graph


class Scope:
    """The terms of one graph or subgraph. `constant` gives the value of an input, if a term may rely on it."""

    def __init__(
        self,
        graph: GraphProto,
        constant: Callable[[str], Array | None] = lambda _: None,
        outer: "Scope | None" = None,
        given: Mapping[str, Term] | None = None,
        depth: int = 0,
    ) -> None:
        self._constant, self._outer, self._depth = constant, outer, depth
        self._root: Scope = outer._root if outer else self
        self._terms = dict(given or {})
        self._nodes = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.output, *graph.value_info)}
        self._own = {*self._nodes, *self._stored, *(value.name for value in graph.input)}

    def term(self, name: str) -> Term:
        scope = self._owner(name)
        if name not in scope._terms:
            term = scope._read(name)
            scope._terms[name] = (
                term if term is not None else ("unknown", object()) if scope._outer else ("value", name)
            )
        return scope._terms[name]

    def sizes(self, name: str) -> tuple[Term, ...]:
        """Of a value of the main graph. There are none if its rank is not known."""
        kind = self._root._types.get(name) if self._owner(name) is self._root else None
        return tuple(
            size.dim_value if size.HasField("dim_value") else ("size", name, axis, size.dim_param)
            for axis, size in enumerate(kind.shape.dim if kind else ())
        )

    def length(self, term: Term) -> Term:
        """None unless the term is a vector."""
        match term:
            case "value", name if len(sizes := self._root.sizes(name)) == 1:
                return sizes[0]
            case "flat", name:
                return reduce(multiply, self._root.sizes(name))
            case "Concat", vector, last if is_scalar(last) and (length := self.length(vector)) is not None:
                return add(length, 1)
            case "from", vector, first if (length := self.length(vector)) is not None:
                return add(length, -first)
            case "ScatterElements", vector, _, _:
                return self.length(vector)
            case ("Range", *_) | ("fold", _, _, ("no elements",), _):
                return "count", term
        return None

    def _owner(self, name: str) -> "Scope":
        return self._outer._owner(name) if self._outer and name not in self._own else self

    def _type(self, name: str) -> int:
        scope = self._owner(name)
        if name in scope._stored:
            return scope._stored[name].data_type
        return scope._types[name].elem_type if name in scope._types else TensorProto.UNDEFINED

    def _read(self, name: str) -> Term:
        if name in self._stored:
            return _of_constant(numpy_helper.to_array(self._stored[name]))
        if (node := self._nodes.get(name)) is None:
            return _of_constant(self._constant(name))
        kind, position = operator(node), list(node.output).index(name)
        if kind == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            return _of_constant(numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.array(value))
        if kind == "If":
            return self._branch(node, position)
        if kind == "Loop":
            return self._loop(node, position)
        if kind in ("Cast", "CastLike"):
            return self._cast(node)
        if kind in ("Shape", "Size"):
            return self._measure(node)
        if kind == "Reshape" and len(self.sizes(node.input[0])) > 1:
            return ("flat", node.input[0]) if self.term(node.input[1]) == -1 else None
        return self._operation(node)

    def _operation(self, node: NodeProto) -> Term:
        kind, axis = operator(node), attribute(node, "axis", 0)
        terms = [self.term(name) if name else None for name in node.input]
        if (axes := attribute(node, "axes")) is not None:
            terms.append(_of_constant(np.array(axes)))
        match kind, *terms:
            case ("Identity" | "Concat", x) | ("Ceil" | "Floor", int(x)):
                return x
            case ("Squeeze", x, *_) | ("Unsqueeze", x, 0 | -1) | ("Reshape", x, -1 | 1) if is_scalar(x):
                return x
            case "Reshape", x, -1 if self.length(x) is not None:
                return x
            case "Unsqueeze", x, 1 | -1:
                return "column", x
            case "Add", left, right:
                return add(left, right)
            case "Sub", left, right:
                return add(left, -right) if isinstance(right, int) else ("Sub", left, right)
            case "Mul", left, right:
                return multiply(left, right)
            case "Equal" | "Less", int(left), int(right):
                return int(left == right if kind == "Equal" else left < right)
            case "Where", test, yes, no if is_scalar(test) and is_scalar(yes) and is_scalar(no):
                return yes if test == 1 or yes == no else no if test == 0 else None
            case "Expand", int(number), ("Concat", int(rows), int(width)):
                return "filled", number, (rows, width)
            case "ReduceProd", ("shape", *sizes):
                return reduce(multiply, sizes)
            case "Gather", ("shape", *sizes), int(which) if -len(sizes) <= which < len(sizes):
                return sizes[which]
            case "Gather", x, 0 | -1 if is_scalar(x):
                return x
            case "Gather", x, where if not axis:
                return element(x, where) if is_scalar(where) and self.length(x) is not None else (kind, x, where)
            case "Slice", x, start, stop, *rest if all(v in (None, n) for v, n in zip(rest, (0, 1), strict=False)):
                return self._slice(x, start, stop)
            case _, x, 0 if kind in _MODES:
                return "reduce", _MODES[kind], attribute(node, "keepdims", 1), x
            case "Concat" | "ConcatFromSequence" | "ScatterElements", *_:
                plain = not (axis or attribute(node, "new_axis")) and attribute(node, "reduction", b"none") == b"none"
                return (kind, *terms) if plain else None
        return (kind, *terms) if kind in _KEPT else None

    def _slice(self, whole: Term, start: Term, stop: Term) -> Term:
        if isinstance(start, int) and isinstance(stop, int) and start >= 0 and stop >= TO_THE_END:
            return ("from", whole, start) if start else whole
        if stop == add(start, 1) and self.length(whole) is not None:
            return element(whole, start)
        return "Slice", whole, start, stop

    def _measure(self, node: NodeProto) -> Term:
        if len(sizes := self.sizes(node.input[0])) < 2:
            sizes = (self.length(self.term(node.input[0])),)
        if None in sizes:
            return None
        if operator(node) == "Size":
            return reduce(multiply, sizes)
        sizes = sizes[attribute(node, "start") : attribute(node, "end")]
        return ("shape", *sizes) if len(sizes) > 1 else sizes[0] if sizes else NO_ELEMENTS

    def _cast(self, node: NodeProto) -> Term:
        """A cast that loses nothing is left out. Sizes and positions count as small enough for any number type."""
        term, source = self.term(node.input[0]), self._type(node.input[0])
        target = attribute(node, "to") if operator(node) == "Cast" else self._type(node.input[1])
        if term in (0, 1) or source == target != TensorProto.UNDEFINED:
            return term
        if (source, target) == (TensorProto.INT32, TensorProto.INT64):
            return term
        match term:
            case int() if abs(term) <= 2**24 and target in _COUNT_TYPES:
                return term
            case ("size", *_) | ("Range", 0, *_) if target in _COUNT_TYPES:
                return term
            case "Mul" | "Sub", _, _ if is_scalar(term) and target in _COUNT_TYPES:
                return term
            case "Not", _:
                return "Cast", term
        return None

    def _branch(self, node: NodeProto, position: int) -> Term:
        def taken(name: str) -> Term:
            body = attribute(node, name)
            return Scope(body, outer=self, depth=self._depth).term(body.output[position].name)

        if isinstance(test := self.term(node.input[0]), int):
            return taken("then_branch" if test else "else_branch")
        return "If", test, taken("then_branch"), taken("else_branch")

    def _loop(self, node: NodeProto, position: int) -> Term:
        """Either a `for` that carries nothing, or a `while` that carries its counter and one more value."""
        body, turn = attribute(node, "body"), ("turn", self._depth)
        trips, entered, *firsts = (self.term(name) if name else None for name in node.input)
        inputs, (again, *outputs) = [value.name for value in body.input], (value.name for value in body.output)
        if trips is not None and entered in (None, 1) and not firsts:
            inner = Scope(body, outer=self, given={inputs[0]: turn, inputs[1]: 1}, depth=self._depth + 1)
            return ("stack", trips, inner.term(outputs[position])) if inner.term(again) == 1 else None
        if trips is not None or len(firsts) != 2 or position > 1:
            return None
        counter = 1 - position
        given = {inputs[2 + counter]: turn, inputs[2 + position]: ("carried", self._depth)}
        inner = Scope(body, outer=self, given=given, depth=self._depth + 1)
        match inner.term(again):
            case "Less", following, stop if following == inner.term(outputs[counter]) == add(turn, 1):
                if entered == ("Less", firsts[counter], stop):
                    return "fold", firsts[counter], stop, firsts[position], inner.term(outputs[position])
        return None


def _of_constant(array: Array | None) -> Term:
    if array is None or array.dtype.kind not in "biuf":
        return None
    if array.shape == (0,):
        return NO_ELEMENTS
    if not array.size or (array != array.flat[0]).any():
        return None
    number = array.item(0)
    number = int(number) if float(number).is_integer() else number
    return number if array.shape in ((), (1,)) else ("filled", number, array.shape)
