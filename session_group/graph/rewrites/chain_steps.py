"""Reads a graph's nodes as steps of the CPU's dense kernel, and folds into each product the steps that follow it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from msgspec import structs
from onnx import NodeProto

from session_group.graph.graph import Graph, attribute, operator
from session_group.graph.rewrites.precision import find_layers, weight_of
from session_group.plan import OWNER, USER_PREFIX, Int8Layer, Layer, Operand, Step
from session_group.tensors import Array, Shape

Samples: TypeAlias = Sequence[Mapping[str, Array]]  # every value of a graph, in a few runs with different sizes
_ARITHMETIC, _ACTIVATIONS = ("Add", "Sub", "Mul", "Div"), ("Relu", "Sigmoid", "Tanh", "Erf")
# The places of a product's operands, in the order in which the kernel applies them.
_BIAS, _ADDEND, _FACTOR, _RESIDUAL = range(1, 5)


def computed_parameters(graph: Graph) -> list[str]:
    """The operands of arithmetic that the graph computes from its weights alone, such as `1 - alpha`."""
    arithmetic = [node for node in graph.nodes if operator(node) in _ARITHMETIC and node.output[0] in graph.sources]
    random = {node.output[0] for node in graph.nodes if node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))}
    names = dict.fromkeys(graph.origin(name) for node in arithmetic for name in node.input if name not in graph.sources)
    return [
        n
        for n in names
        if n in graph.producers and graph.constant(n) is None and random.isdisjoint(graph.upstream([n]))
    ]


class StepReader:
    """The samples' shapes say what is worth trying. The kernel's caller checks the shapes of each batch."""

    def __init__(
        self, graph: Graph, samples: Samples, int8: Mapping[str, Int8Layer], parameters: Mapping[str, Array]
    ) -> None:
        self._parameters = parameters
        self._graph, self._samples, self._int8, self._layers = graph, samples, int8, find_layers(graph)
        self.constants: dict[str, Array] = {}

    def width(self, name: str) -> int:
        """Of the last axis, or 0 for a value that is not rows of floats with one width."""
        arrays = [sample.get(name) for sample in self._samples]
        widths = {a.shape[-1] if a is not None and a.ndim > 1 and a.dtype == np.float32 else 0 for a in arrays}
        return widths.pop() if len(widths) == 1 else 0

    def rows(self, name: str) -> tuple[Shape, ...]:
        """The other axes, in each sample."""
        return tuple(sample[name].shape[:-1] for sample in self._samples)

    def read(self, node: NodeProto) -> list[Step]:
        """The last step makes the node's output. There are none if the kernel cannot run the node."""
        kind, target = operator(node), node.output[0]
        width = self.width(target)
        if not width or any(node.output[1:]) or not (kind in _ARITHMETIC or self.width(node.input[0])):
            return []
        if target in self._layers:
            return self._product(node, width)
        last_axis = attribute(node, "axis", -1) in (-1, len(self.rows(target)[0]))
        if kind == "Gather" and node.input[1] == OWNER and node.input[0].startswith(USER_PREFIX):
            plain = len(self.rows(target)[0]) == 1 and not attribute(node, "axis", 0)
            return [Step("copy", target, width, (Operand(node.input[0], "gathered"),))] * plain
        if kind == "Concat" and last_axis and all(widths := tuple(map(self.width, node.input))):
            return [Step("concat", target, width, tuple(Operand(name, "rows") for name in node.input), widths)]
        if kind == "LayerNormalization" and last_axis:
            plain_rows = Step(
                "standardise",
                f"{target}/standardised",
                width,
                (Operand(node.input[0], "rows"), self._number(node, "epsilon", 1e-5)),
            )
            rest = [self._operand(name, target) for name in node.input[1:] if name]
            operands = (Operand(plain_rows.target, "rows"), *rest)
            return [plain_rows, Step("mul" if len(rest) == 1 else "multiply_add", target, width, operands)] * all(rest)
        operation, operands = self._elementwise(node, [self._operand(name, target) for name in node.input])
        return [Step(operation, target, width, operands)] if operation and all(operands) else []

    def _elementwise(self, node: NodeProto, operands: list[Operand | None]) -> tuple[str, tuple[Operand | None, ...]]:
        kind = operator(node)
        if kind in (*_ARITHMETIC, *_ACTIVATIONS, "PRelu") or (
            kind == "Gelu" and attribute(node, "approximate", b"none") == b"none"
        ):
            return kind.lower(), tuple(operands)
        if kind == "Identity":
            return "copy", tuple(operands)
        if kind == "LeakyRelu":
            return "prelu", (*operands, self._number(node, "alpha", 0.01))
        if kind == "BatchNormalization" and len(self.rows(node.output[0])[0]) == 1:
            fixed = all(one and one.kind == "weight" for one in operands[1:]) and not attribute(node, "training_mode")
            return "batch_normalise" * fixed, (*operands, self._number(node, "epsilon", 1e-5))
        return "", ()

    def _product(self, node: NodeProto, width: int) -> list[Step]:
        target, (matrix, _, inputs, _) = node.output[0], weight_of(self._graph, node)
        operands: list[Operand | None] = [Operand(node.input[0], "rows"), None, None, None, None]
        for name in filter(None, node.input[2:]):
            if not (added := self._operand(name, target)):
                return []
            operands[_BIAS if added.kind == "weight" else _ADDEND] = added
        layer = Layer(matrix, bool(attribute(node, "transB", 0)), inputs, self._int8.get(target))
        return [Step("product", target, width, tuple(operands), layer=layer)]

    def _operand(self, name: str, target: str) -> Operand | None:
        """A value with the target's shape, or a weight or constant that is the same for each of its rows."""
        graph, width = self._graph, self.width(target)
        if name in graph.sources:
            return Operand(name, "rows") if self.width(name) == width and self.rows(name) == self.rows(target) else None
        constant = graph.constant(name := graph.origin(name))
        found = (graph.weights.get(name) or self._parameters.get(name)) if constant is None else constant
        if found is None or found.dtype != np.float32 or found.shape[-1:] not in ((), (1,), (width,)):
            return None
        if len(found.shape) > 2 or found.shape[:-1] not in ((), (1,)):
            return None
        if constant is not None:
            self.constants[name] = constant
        return Operand(name, "weight")

    def _number(self, node: NodeProto, name: str, default: float) -> Operand:
        value = np.array(attribute(node, name, default), np.float32)
        self.constants[label := f"freshrank/number/{value.item()!r}"] = value
        return Operand(label, "weight")


def without_copies(steps: Sequence[Step], kept: Collection[str]) -> list[Step]:
    """Steps read the source of a copy or a gather in its place. Only the `kept` values are still copied."""
    sources: dict[str, Operand] = {}
    direct = []
    for step in steps:
        operands = tuple(_behind_copies(operand, sources) for operand in step.operands)
        if step.operation == "copy" and step.target not in kept and operands[0]:
            sources[step.target] = operands[0]
        else:
            direct.append(structs.replace(step, operands=operands))
    return direct


def with_epilogues(steps: Sequence[Step], kept: Collection[str]) -> list[Step]:
    """Folds into each product the steps after it that the kernel can apply to its sums. The `kept` values stay."""
    readers = Counter(operand.name for step in steps for operand in step.operands if operand)
    folded: dict[str, Step] = {}  # a product moves to the place of the step that it absorbs, after that one's operands
    for step in steps:
        merged = step
        for operand in filter(None, step.operands):
            alone = operand.kind == "rows" and readers[operand.name] == 1 and operand.name not in kept
            if alone and operand.name in folded and (product := _absorb(folded[operand.name], step)):
                merged = product
                del folded[operand.name]
                break
        folded[step.target] = merged
    return list(folded.values())


def _behind_copies(operand: Operand | None, sources: Mapping[str, Operand]) -> Operand | None:
    if operand is None or operand.name not in sources:
        return operand
    return sources[operand.name] if operand.kind == "rows" else Operand(sources[operand.name].name, operand.kind)


def _absorb(product: Step, step: Step) -> Step | None:
    """The product with a step that reads it as part of its epilogue, if a later place there is free."""
    if product.operation != "product" or product.relu or step.operation not in ("add", "mul", "relu"):
        return None
    if step.operation == "relu":
        return structs.replace(product, target=step.target, relu=True)
    other = next(operand for operand in step.operands if operand and operand.name != product.target)
    places = (_FACTOR,) if step.operation == "mul" else (_BIAS, _ADDEND, _RESIDUAL)[other.kind != "weight" :]
    for place in places:
        if not any(product.operands[place:]):
            operands = (*product.operands[:place], other, *product.operands[place + 1 :])
            return structs.replace(product, target=step.target, operands=operands)
    return None
