"""Translates an index graph into steps for the engine's own kernel, if it only picks columns and does INT64 sums."""

import math
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from session_group.graph.editor import sliced_columns
from session_group.graph.facts import Facts
from session_group.graph.graph import VIEWS, Graph, attribute, operator
from session_group.graph.ports import axis_names
from session_group.plan import OWNER, IdStep, IdSteps

# By the type that is read and the type that is written.
_READS = {
    ("int64", "int64"): "int64",
    ("int32", "int32"): "int32",
    ("int32", "int64"): "widen",
    ("float32", "int64"): "truncate",
}


class _Columns(NamedTuple):
    """A value as some neighbouring columns of another that is in memory."""

    source: str
    start: int
    width: int


class _UnsupportedError(Exception):
    pass


def translate_index(graph: Graph, facts: Facts) -> IdSteps | None:
    try:
        return _Translator(graph, facts).translate()
    except _UnsupportedError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _UnsupportedError


class _Translator:
    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._graph, self._facts = graph, facts
        self._steps: list[IdStep] = []
        self._constants: dict[str, tuple[int, ...]] = {}
        self._values = {name: _Columns(name, 0, self._width(name)) for name in graph.inputs}

    def translate(self) -> IdSteps:
        # The kernel trusts these widths, so they must be ones that every request is checked against.
        for name, declared in self._graph.inputs.items():
            _require(tuple(axis_names(declared)[1:]) == self._facts[name].shape[1:])
        for node in self._graph.nodes:
            if operator(node) != "Constant":
                _require(len(node.output) == 1)
                self._values[node.output[0]] = self._translate(node, node.output[0])
        for name in self._graph.outputs:
            if self._values[name].source != name:
                self._write(name)
        return IdSteps(tuple(self._steps), self._constants)

    def _translate(self, node: NodeProto, name: str) -> _Columns:
        kind, width = operator(node), self._width(name)
        if kind in ("Add", "Sub", "Mul", "Div", "Mod"):
            return self._arithmetic(node, name)
        _require(node.input[0] in self._values)
        value, fact = self._values[node.input[0]], self._facts[node.input[0]]
        if kind == "Gather" and node.input[1] == OWNER and attribute(node, "axis", 0) == 0:
            return self._step(IdStep("spread", name, self._whole(node.input[0]), OWNER, width, count=width))
        _require(fact.side == self._facts[name].side)
        if kind in VIEWS or kind == "Cast":
            # A cast is made when the columns are read, so there may be only one that changes the type.
            _require(self._facts[name].dtype == fact.dtype or fact.dtype == self._facts[value.source].dtype)
            _require((fact.dtype.name, self._facts[name].dtype.name) in _READS or fact.dtype == self._facts[name].dtype)
            return value
        start = self._first_column(node, value.width) if len(fact.shape) == 2 else None
        _require(start is not None)
        return _Columns(value.source, value.start + (start or 0), width)

    def _first_column(self, node: NodeProto, total: int) -> int | None:
        if operator(node) == "Slice":
            span = sliced_columns(self._graph, node, total)
            return span[0] if span else None
        if operator(node) != "Gather" or attribute(node, "axis") not in (1, -1):
            return None
        index = self._graph.constant(node.input[1])
        return int(index.item()) % total if index is not None and index.size == 1 else None

    def _arithmetic(self, node: NodeProto, name: str) -> _Columns:
        result, operands = self._facts[name], []
        _require(result.dtype == np.int64 and not attribute(node, "fmod", 0))
        for given in node.input:
            if given in self._values:
                _require((self._facts[given].shape, self._facts[given].side) == (result.shape, result.side))
                operands.append(self._whole(given))
                continue
            _require((constant := self._graph.constant(given)) is not None)
            row = np.asarray(constant)
            _require(row.size == 1 or (len(result.shape) > 1 and row.size == row.shape[-1] == result.shape[-1]))
            self._constants[given] = tuple(row.ravel().tolist())
            operands.append(given)
        if operator(node) in ("Div", "Mod"):  # no request may choose a divisor, since 0 would end the process
            _require(min(self._constants.get(node.input[1], [0])) > 0)
        return self._step(IdStep(operator(node), name, operands[0], operands[1], count=self._width(name)))

    def _whole(self, name: str) -> str:
        """Where an INT64 value's rows lie end to end."""
        _require(self._facts[name].dtype == np.int64)
        source, _, count = self._values[name]
        if count == self._width(source) and self._facts[source].dtype == np.int64:
            return source
        self._write(name)
        return name

    def _write(self, name: str) -> None:
        source, start, count = self._values[name]
        operation = _READS.get((self._facts[source].dtype.name, self._facts[name].dtype.name), "")
        _require(operation)
        self._values[name] = self._step(IdStep(operation, name, source, "", self._width(source), start, count))

    def _step(self, step: IdStep) -> _Columns:
        self._steps.append(step)
        return _Columns(step.target, 0, step.count)

    def _width(self, name: str) -> int:
        _require(name in self._facts and self._facts[name].static and all(self._facts[name].shape))
        return math.prod(self._facts[name].shape[1:])
